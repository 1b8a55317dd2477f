#include "base/os.h"

#include "base/hash.h"
#include "base/text.h"

#ifdef _WIN32

#include "base/os_windows_abi.h"

#include <io.h>
#include <process.h>
#include <stdlib.h>

enum { FI__LONGEST_PATH = 4096 };

#define FI__FOREVER ((fi__dword)-1)
#define FI__NO_SUCH_LIBRARY "it, or a library that it needs, is missing"

/* Why the latest call failed. */
static const char *fi__system_fault(void) {
    switch (GetLastError()) {
    case FI__WIN_ERROR_FILE_NOT_FOUND:
    case FI__WIN_ERROR_PATH_NOT_FOUND: return "No such file or directory";
    case FI__WIN_ERROR_ACCESS_DENIED: return "Permission denied";
    case FI__WIN_ERROR_NOT_ENOUGH_MEMORY: return "Not enough memory";
    case FI__WIN_ERROR_WRITE_PROTECT: return "Read-only file system";
    case FI__WIN_ERROR_SHARING_VIOLATION: return "another program is using it";
    case FI__WIN_ERROR_HANDLE_EOF: return FI__CUT_SHORT;
    case FI__WIN_ERROR_DISK_FULL: return "No space left on device";
    case FI__WIN_ERROR_INVALID_NAME: return "Windows does not allow that name";
    case FI__WIN_ERROR_MOD_NOT_FOUND: return FI__NO_SUCH_LIBRARY;
    case FI__WIN_ERROR_BAD_EXE_FORMAT: return "it is not a library for this system";
    case FI__WIN_ERROR_INSUFFICIENT_BUFFER:
    case FI__WIN_ERROR_FILENAME_EXCED_RANGE: return "File name too long";
    case FI__WIN_ERROR_NO_UNICODE_TRANSLATION: return "its name is not UTF-8";
    default: return "Input/output error";
    }
}

/* ---- Paths and the environment ---- */

typedef wchar_t fi__wide_path[FI__LONGEST_PATH];

/* Some calls take only backslashes. */
static bool fi__widen(const char *path, fi__wide_path wide) {
    if (!MultiByteToWideChar(FI__WIN_CP_UTF8, FI__WIN_MB_ERR_INVALID_CHARS, path, -1, wide,
                             FI__LONGEST_PATH))
        return false;
    for (; *wide; wide++)
        if (*wide == '/') *wide = '\\';
    return true;
}

static char *fi__narrow(fi__job *job, const wchar_t *wide) {
    int size = WideCharToMultiByte(FI__WIN_CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
    char *text = FI__NEW(job, char, size + 1);
    WideCharToMultiByte(FI__WIN_CP_UTF8, 0, wide, -1, text, size, NULL, NULL);
    return text;
}

/* NULL if it fails. Others may still rename or delete the file, and no child inherits it. */
static void *fi__open_handle(const char *path, fi__dword access, fi__dword disposition,
                             fi__dword flags) {
    fi__wide_path wide;
    if (!fi__widen(path, wide)) return NULL;
    void *file =
        CreateFileW(wide, access, FI__WIN_FILE_SHARE_VALID_FLAGS, NULL, disposition, flags, NULL);
    return (intptr_t)file == -1 ? NULL : file;
}

static void *fi__open_file_or_folder(const char *path, fi__dword access, fi__dword flags) {
    return fi__open_handle(path, access, FI__WIN_OPEN_EXISTING,
                           flags | FI__WIN_FILE_FLAG_BACKUP_SEMANTICS);
}

/* On a server, or from the root of a named drive. */
bool fi__is_absolute(const char *path) {
    return strspn(path, "/\\") >= 2 || (*path && path[1] == ':' && strspn(path + 2, "/\\"));
}

const char *fi__real_path(fi__job *job, const char *path) {
    void *file = fi__open_file_or_folder(path, 0, 0);
    if (!file) return NULL;
    fi__wide_path wide, given;
    fi__dword length = GetFinalPathNameByHandleW(file, wide, FI__LONGEST_PATH, 0);
    CloseHandle(file);
    bool is_named = length && length < FI__LONGEST_PATH; /* some file systems cannot say */
    if (!is_named && !(fi__widen(path, given) && _wfullpath(wide, given, FI__LONGEST_PATH)))
        return NULL;
    char *real = fi__narrow(job, wide);
    for (char *at = real; (at = strchr(at, '\\'));) *at = '/';
    return real;
}

static void fi__close_listing(void *listing) { _findclose(*(const intptr_t *)listing); }

fi__paths fi__list_folder(fi__job *job, const char *folder) {
    fi__paths names = FI__ZERO;
    fi__wide_path pattern;
    struct _wfinddata64_t entry;
    if (!fi__widen(fi__format(job, "%s/*", folder), pattern)) return names;
    intptr_t listing = _wfindfirst64(pattern, &entry);
    if (listing == -1) return names;
    fi__cleanup opened;
    fi__defer(job, &opened, fi__close_listing, &listing);
    do FI__PUSH(job, names, fi__narrow(job, entry.name));
    while (!_wfindnext64(listing, &entry));
    fi__undo(job);
    return names;
}

const char *fi__variable(fi__job *job, const char *name) {
    fi__wide_path wide_name;
    fi__dword room = fi__widen(name, wide_name) ? GetEnvironmentVariableW(wide_name, NULL, 0) : 0;
    if (!room) return NULL;
    wchar_t *value = FI__NEW(job, wchar_t, room);
    GetEnvironmentVariableW(wide_name, value, room);
    return fi__narrow(job, value);
}

const char *fi__user_cache_folder(fi__job *job) {
    const char *folder = fi__variable(job, "LOCALAPPDATA");
    return folder && fi__is_absolute(folder) ? folder : NULL;
}

/* ---- Files ---- */

/* `file->written` counts tenths of a microsecond from 1601. */
static bool fi__examine_handle(void *handle, bool *is_regular, fi__file *file) {
    const fi__dword irregular =
        FI__WIN_FILE_ATTRIBUTE_DIRECTORY | FI__WIN_FILE_ATTRIBUTE_REPARSE_POINT;
    fi__handle_information about = FI__ZERO;
    bool is_on_disk = GetFileType(handle) == FI__WIN_FILE_TYPE_DISK;
    if (is_on_disk &&
        !GetFileInformationByHandle(handle, (struct _BY_HANDLE_FILE_INFORMATION *)&about))
        return false;
    *is_regular = is_on_disk && !(about.attributes & irregular);
    file->size = (size_t)about.size_high << 32 | about.size_low;
    file->written = (uint64_t)about.written[1] << 32 | about.written[0];
    return true;
}

bool fi__examine_file(const char *path, fi__file_facts *facts) {
    const int64_t ticks_a_second = 10000000, seconds_from_1601_to_1970 = 11644473600;
    void *handle = fi__open_file_or_folder(path, FI__WIN_FILE_READ_ATTRIBUTES,
                                           FI__WIN_FILE_FLAG_OPEN_REPARSE_POINT);
    fi__file file = FI__ZERO;
    bool is_known = handle && fi__examine_handle(handle, &facts->is_regular, &file);
    if (handle) CloseHandle(handle);
    facts->size = (int64_t)file.size;
    facts->touched = (int64_t)file.written / ticks_a_second - seconds_from_1601_to_1970;
    return is_known;
}

void fi__touch_file(const char *path) {
    void *file = fi__open_file_or_folder(path, FI__WIN_FILE_WRITE_ATTRIBUTES, 0);
    if (!file) return;
    uint64_t now;
    GetSystemTimeAsFileTime((struct _FILETIME *)&now);
    SetFileTime(file, NULL, NULL, (const struct _FILETIME *)&now);
    CloseHandle(file);
}

void fi__remove_file(const char *path) {
    fi__wide_path wide;
    if (fi__widen(path, wide)) DeleteFileW(wide);
}

/* `handle` is what opening has just returned. */
static const char *fi__adopt_handle(void *handle, fi__file *file) {
    bool is_regular;
    file->handle = (intptr_t)handle;
    file->is_open = handle != NULL;
    const char *fault = !handle || !fi__examine_handle(handle, &is_regular, file)
                            ? fi__system_fault()
                        : is_regular ? NULL
                                     : "it is not a regular file";
    if (fault) fi__close_file(file);
    return fault;
}

const char *fi__open_file(const char *path, fi__file *file) {
    return fi__adopt_handle(fi__open_file_or_folder(path, FI__WIN_FILE_GENERIC_READ, 0), file);
}

void fi__close_file(void *data) {
    fi__file *file = (fi__file *)data;
    if (file->is_open) CloseHandle((void *)file->handle);
    file->is_open = false;
}

static fi__dword fi__at_once(size_t size) { return (fi__dword)FI__MIN(size, (size_t)16 << 20); }

const char *fi__read_at(const fi__file *file, size_t offset, void *to, size_t size) {
    fi__dword got = 0;
    for (size_t done = 0; done < size; done += got) {
        fi__overlapped place = FI__ZERO;
        place.offset_low = (fi__dword)(offset + done);
        place.offset_high = (fi__dword)((offset + done) >> 32);
        if (!ReadFile((void *)file->handle, (char *)to + done, fi__at_once(size - done), &got,
                      (struct _OVERLAPPED *)&place))
            return fi__system_fault();
        if (!got) return FI__CUT_SHORT;
    }
    return NULL;
}

bool fi__is_hole(const fi__file *file, size_t offset, size_t size) {
    (void)file, (void)offset, (void)size;
    return false;
}

bool fi__was_written_since_opening(const fi__file *file) {
    fi__file now = *file;
    bool is_regular;
    return !fi__examine_handle((void *)file->handle, &is_regular, &now) || now.size != file->size ||
           now.written != file->written;
}

/* A process may have millions of handles. */
bool fi__can_stay_open(const fi__file *file) {
    (void)file;
    return true;
}

const char *fi__create_draft(fi__job *job, fi__draft_file *draft) {
    fi__file_facts old;
    if (fi__examine_file(draft->path, &old) && !old.is_regular) return "it is not a regular file";
    /* The process and the job's address make the name unique among living writers. */
    draft->name = fi__format(job, "%s.%lu.%p", draft->path, GetCurrentProcessId(), (void *)job);
    void *handle =
        fi__open_handle(draft->name, FI__WIN_FILE_GENERIC_WRITE, FI__WIN_CREATE_ALWAYS, 0);
    draft->file.handle = (intptr_t)handle;
    draft->file.is_open = handle != NULL;
    return handle ? NULL : fi__system_fault();
}

const char *fi__append_to_draft(const fi__draft_file *draft, fi__blob piece) {
    fi__dword written = 0;
    for (size_t done = 0; done < piece.size; done += written)
        if (!WriteFile((void *)draft->file.handle, (const char *)piece.bytes + done,
                       fi__at_once(piece.size - done), &written, NULL))
            return fi__system_fault();
    return NULL;
}

static bool fi__move_file(const char *from, const char *to) {
    fi__wide_path wide_from, wide_to;
    return fi__widen(from, wide_from) && fi__widen(to, wide_to) &&
           MoveFileExW(wide_from, wide_to,
                       FI__WIN_MOVEFILE_REPLACE_EXISTING | FI__WIN_MOVEFILE_WRITE_THROUGH);
}

/* A file that is open, as a large model's are, cannot be replaced. But it can be moved aside. */
static const char *fi__move_over(const char *draft, const char *path, const char *aside) {
    if (fi__move_file(draft, path)) return NULL;
    const char *fault = fi__system_fault();
    if (!fi__move_file(path, aside)) return fault;
    fault = fi__move_file(draft, path) ? NULL : fi__system_fault();
    if (fault) fi__move_file(aside, path);
    else fi__remove_file(aside);
    return fault;
}

const char *fi__publish_draft(fi__job *job, fi__draft_file *draft) {
    if (draft->is_durable && !FlushFileBuffers((void *)draft->file.handle))
        return fi__system_fault();
    fi__close_file(&draft->file);
    /* An earlier file may still be aside, if it is still open. */
    const char *aside = fi__format(job, "%s.%.0f", draft->name, 1e3 * fi__clock_ms());
    const char *fault = fi__move_over(draft->name, draft->path, aside);
    if (!fault) draft->name = NULL;
    return fault;
}

static void fi__unlock_folder(void *mutex) {
    if (!mutex) return;
    ReleaseMutex(mutex);
    CloseHandle(mutex);
}

/* Folders cannot be locked, so a mutex that is named after this one stands for it. */
void fi__lock_folder(fi__job *job, fi__cleanup *cleanup, const char *folder) {
    const char *real = fi__real_path(job, folder);
    unsigned long long key = fi__mix_string(0, real ? real : folder);
    fi__wide_path name;
    fi__widen(fi__format(job, "Global/fastinfer-%016llx", key), name);
    void *mutex = CreateMutexW(NULL, false, name);
    if (mutex) WaitForSingleObject(mutex, FI__FOREVER);
    fi__defer(job, cleanup, fi__unlock_folder, mutex);
}

void fi__make_private_folders(fi__job *job, const char *path) {
    fi__wide_path folder;
    for (const char *slash = strpbrk(path + 1, "/\\"); slash; slash = strpbrk(slash + 1, "/\\"))
        if (fi__widen(fi__format(job, "%.*s", (int)(slash - path), path), folder))
            CreateDirectoryW(folder, NULL);
}

const char *fi__choose_private_folder(fi__job *job, const char **folder) {
    (void)job, (void)folder;
    return NULL;
}

const char *fi__open_private_file(fi__job *job, const char *path, fi__file *file) {
    (void)job;
    return fi__open_file(path, file);
}

/* ---- Pages ---- */

void *fi__reserve_pages(size_t size) {
    return VirtualAlloc(NULL, size, FI__WIN_MEM_RESERVE, FI__WIN_PAGE_NOACCESS);
}

bool fi__commit_pages(void *pages, size_t size) {
    return VirtualAlloc(pages, size, FI__WIN_MEM_COMMIT, FI__WIN_PAGE_READWRITE) != NULL;
}

void fi__decommit_pages(void *pages, size_t size) {
    VirtualFree(pages, size, FI__WIN_MEM_DECOMMIT);
}

void fi__release_pages(void *pages, size_t size) {
    (void)size;
    VirtualFree(pages, 0, FI__WIN_MEM_RELEASE);
}

/* ---- Libraries ---- */

/* These flags leave out the current folder, and PATH with it. */
void *fi__open_library(const char *name) {
    fi__dword flags = FI__WIN_LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    if (fi__is_absolute(name)) flags |= FI__WIN_LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR;
    fi__wide_path wide;
    return fi__widen(name, wide) ? LoadLibraryExW(wide, NULL, flags) : NULL;
}

const char *fi__library_fault(fi__job *job) {
    (void)job;
    return fi__system_fault();
}

bool fi__means_missing(const char *fault, const char *name) {
    (void)name;
    return fi__equal_strings(fault, FI__NO_SUCH_LIBRARY);
}

void *fi__loaded_library(const char *name) {
    struct HINSTANCE__ *library = NULL;
    fi__wide_path wide;
    if (fi__widen(name, wide))
        GetModuleHandleExW(FI__WIN_GET_MODULE_HANDLE_EX_FLAG_PIN, wide, &library);
    return library;
}

const char *fi__library_path(fi__job *job, void *library) {
    fi__wide_path wide = FI__ZERO;
    GetModuleFileNameW((struct HINSTANCE__ *)library, wide, FI__LONGEST_PATH - 1);
    return fi__narrow(job, wide);
}

bool fi__find_function(void *library, const char *name, void *function) {
    fi__procedure symbol = GetProcAddress((struct HINSTANCE__ *)library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

/* ---- Time and threads ---- */

double fi__clock_ms(void) {
    int64_t ticks, ticks_a_second;
    QueryPerformanceCounter((union _LARGE_INTEGER *)&ticks);
    QueryPerformanceFrequency((union _LARGE_INTEGER *)&ticks_a_second);
    return 1e3 * (double)ticks / (double)ticks_a_second;
}

void fi__mutex_init(fi__mutex *mutex) { *mutex = NULL; }
void fi__mutex_destroy(fi__mutex *mutex) { (void)mutex; }
void fi__mutex_lock(fi__mutex *mutex) { AcquireSRWLockExclusive((struct _RTL_SRWLOCK *)mutex); }
void fi__mutex_unlock(void *mutex) { ReleaseSRWLockExclusive((struct _RTL_SRWLOCK *)mutex); }

void fi__call_once(fi__once *once, void (*function)(void)) {
    int is_pending = false;
    InitOnceBeginInitialize((struct _RTL_RUN_ONCE *)once, 0, &is_pending, NULL);
    if (!is_pending) return;
    function();
    InitOnceComplete((struct _RTL_RUN_ONCE *)once, 0, NULL);
}

int fi__processor_count(void) { return (int)GetActiveProcessorCount(FI__WIN_ALL_PROCESSOR_GROUPS); }

static unsigned fi__run_thread(void *data) {
    const fi__thread *thread = (const fi__thread *)data;
    thread->work(thread->data);
    return 0;
}

bool fi__start_thread(fi__thread *thread) {
    thread->handle =
        (void *)_beginthreadex(NULL, (unsigned)thread->stack_bytes, fi__run_thread, thread,
                               FI__WIN_STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->handle != NULL;
}

void fi__join_thread(const fi__thread *thread) {
    WaitForSingleObject(thread->handle, FI__FOREVER);
    CloseHandle(thread->handle);
}

#endif
