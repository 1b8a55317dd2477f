#include "cli.h"

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#include <windows.h>

#include <direct.h>
#include <errno.h>
#include <io.h>
#include <process.h>
#include <shellapi.h>
#include <stdlib.h>

#ifdef _MSC_VER
#pragma comment(lib, "shell32")
#endif

static wchar_t *widened(const char *text) {
    int size = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
    wchar_t *wide = NEW(wchar_t, size + 1);
    MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, size);
    return wide;
}

static char *narrowed(const wchar_t *wide) {
    int size = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
    char *text = NEW(char, size + 1);
    WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, size, NULL, NULL);
    return text;
}

static UINT earlier_code_page;

/* The console outlives the program. */
static void restore_console(void) {
    fflush(stdout);
    SetConsoleOutputCP(earlier_code_page);
}

/* main's own arguments have lost whatever the system's code page cannot spell. */
char **start_program(int *argc, char **argv) {
    earlier_code_page = GetConsoleOutputCP();
    if (SetConsoleOutputCP(CP_UTF8)) atexit(restore_console);
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), argc);
    if (!wide) fail("cannot read the command line");
    argv = NEW(char *, *argc + 1);
    for (int i = 0; i < *argc; i++) argv[i] = narrowed(wide[i]);
    LocalFree((HLOCAL)wide);
    return argv;
}

bool shows_status(void) {
    HANDLE console = GetStdHandle(STD_ERROR_HANDLE);
    DWORD mode;
    return GetConsoleMode(console, &mode) &&
           SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

int terminal_columns(void) {
    CONSOLE_SCREEN_BUFFER_INFO screen;
    if (!GetConsoleScreenBufferInfo(GetStdHandle(STD_OUTPUT_HANDLE), &screen)) return 0;
    return screen.srWindow.Right - screen.srWindow.Left + 1;
}

/* ---- Files ---- */

FILE *open_file(const char *path, const char *mode) {
    return _wfopen(widened(path), widened(mode));
}

size_t file_size(FILE *file) {
    long long size = _filelengthi64(_fileno(file));
    return size < 0 ? 0 : (size_t)size;
}

bool file_exists(const char *path) { return _waccess(widened(path), 0) == 0; }

bool is_writable(const char *path) {
    const int for_writing = 2;
    return _waccess(widened(path), for_writing) == 0;
}

static bool identify(const char *path, BY_HANDLE_FILE_INFORMATION *about) {
    HANDLE file =
        CreateFileW(widened(path), 0, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                    OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (file == INVALID_HANDLE_VALUE) return false;
    bool is_known = GetFileInformationByHandle(file, about);
    CloseHandle(file);
    return is_known;
}

bool are_one_file(const char *a, const char *b) {
    BY_HANDLE_FILE_INFORMATION x, y;
    return identify(a, &x) && identify(b, &y) && x.dwVolumeSerialNumber == y.dwVolumeSerialNumber &&
           x.nFileIndexHigh == y.nFileIndexHigh && x.nFileIndexLow == y.nFileIndexLow;
}

/* A drive or a share is refused for another reason than that it exists. */
bool make_folder(const char *path) { return file_exists(path) || _wmkdir(widened(path)) == 0; }

bool list_folder(const char *folder, void (*take)(void *data, const char *name), void *data) {
    struct _wfinddata64_t entry;
    intptr_t listing = _wfindfirst64(widened(format("%s\\*", folder)), &entry);
    if (listing == -1) return false;
    do take(data, narrowed(entry.name));
    while (!_wfindnext64(listing, &entry));
    _findclose(listing);
    return true;
}

/* ---- Time and threads ---- */

double seconds_now(void) {
    LARGE_INTEGER ticks, ticks_a_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&ticks_a_second);
    return (double)ticks.QuadPart / (double)ticks_a_second.QuadPart;
}

static SRWLOCK program_lock = SRWLOCK_INIT;

void lock_program(void) { AcquireSRWLockExclusive(&program_lock); }
void unlock_program(void) { ReleaseSRWLockExclusive(&program_lock); }

struct os_thread {
    void (*work)(void *data);
    void *data;
    HANDLE handle;
};

static unsigned __stdcall run_thread(void *data) {
    const os_thread *thread = (const os_thread *)data;
    thread->work(thread->data);
    return 0;
}

os_thread *start_thread(void (*work)(void *data), void *data) {
    os_thread *thread = NEW(os_thread, 1);
    thread->work = work;
    thread->data = data;
    thread->handle = (HANDLE)_beginthreadex(NULL, 0, run_thread, thread, 0, NULL);
    return thread->handle ? thread : NULL;
}

void join_thread(os_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

#endif
