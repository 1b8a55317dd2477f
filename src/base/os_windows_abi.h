/* The part of kernel32 that we use. windows.h would leave its macros, such as `min` and `near`, in
   the user's file. The types are exactly its own, so that the user may include it too. */
#ifndef FI__OS_WINDOWS_ABI_H
#define FI__OS_WINDOWS_ABI_H

#include <stddef.h>

/* Each is FI__WIN_ and Microsoft's name. */
enum {
    FI__WIN_CP_UTF8 = 65001,
    FI__WIN_MB_ERR_INVALID_CHARS = 8,
    FI__WIN_FILE_GENERIC_READ = 0x120089,
    FI__WIN_FILE_GENERIC_WRITE = 0x120116,
    FI__WIN_FILE_READ_ATTRIBUTES = 0x80,
    FI__WIN_FILE_WRITE_ATTRIBUTES = 0x100,
    FI__WIN_FILE_SHARE_VALID_FLAGS = 7,
    FI__WIN_CREATE_ALWAYS = 2,
    FI__WIN_OPEN_EXISTING = 3,
    FI__WIN_FILE_FLAG_OPEN_REPARSE_POINT = 0x200000,
    FI__WIN_FILE_FLAG_BACKUP_SEMANTICS = 0x2000000,
    FI__WIN_FILE_ATTRIBUTE_DIRECTORY = 0x10,
    FI__WIN_FILE_ATTRIBUTE_REPARSE_POINT = 0x400,
    FI__WIN_FILE_TYPE_DISK = 1,
    FI__WIN_PAGE_NOACCESS = 1,
    FI__WIN_PAGE_READWRITE = 4,
    FI__WIN_MEM_COMMIT = 0x1000,
    FI__WIN_MEM_RESERVE = 0x2000,
    FI__WIN_MEM_DECOMMIT = 0x4000,
    FI__WIN_MEM_RELEASE = 0x8000,
    FI__WIN_MOVEFILE_REPLACE_EXISTING = 1,
    FI__WIN_MOVEFILE_WRITE_THROUGH = 8,
    FI__WIN_LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR = 0x100,
    FI__WIN_LOAD_LIBRARY_SEARCH_DEFAULT_DIRS = 0x1000,
    FI__WIN_GET_MODULE_HANDLE_EX_FLAG_PIN = 1,
    FI__WIN_ALL_PROCESSOR_GROUPS = 0xffff,
    FI__WIN_STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000,

    FI__WIN_ERROR_FILE_NOT_FOUND = 2,
    FI__WIN_ERROR_PATH_NOT_FOUND = 3,
    FI__WIN_ERROR_ACCESS_DENIED = 5,
    FI__WIN_ERROR_NOT_ENOUGH_MEMORY = 8,
    FI__WIN_ERROR_WRITE_PROTECT = 19,
    FI__WIN_ERROR_SHARING_VIOLATION = 32,
    FI__WIN_ERROR_HANDLE_EOF = 38,
    FI__WIN_ERROR_DISK_FULL = 112,
    FI__WIN_ERROR_INSUFFICIENT_BUFFER = 122,
    FI__WIN_ERROR_INVALID_NAME = 123,
    FI__WIN_ERROR_MOD_NOT_FOUND = 126,
    FI__WIN_ERROR_BAD_EXE_FORMAT = 193,
    FI__WIN_ERROR_FILENAME_EXCED_RANGE = 206,
    FI__WIN_ERROR_NO_UNICODE_TRANSLATION = 1113
};

typedef unsigned long fi__dword;

/* BY_HANDLE_FILE_INFORMATION. Times are a low half and then a high one. */
typedef struct fi__handle_information {
    fi__dword attributes, created[2], accessed[2], written[2], volume;
    fi__dword size_high, size_low, links, index_high, index_low;
} fi__handle_information;

/* OVERLAPPED. */
typedef struct fi__overlapped {
    size_t status, transferred;
    fi__dword offset_low, offset_high;
    void *event;
} fi__overlapped;

#ifdef __cplusplus
extern "C" {
#endif

struct _BY_HANDLE_FILE_INFORMATION;
struct _FILETIME;
struct _OVERLAPPED;
struct _RTL_RUN_ONCE;
struct _RTL_SRWLOCK;
struct _SECURITY_ATTRIBUTES;
struct HINSTANCE__;
union _LARGE_INTEGER;

/* MinGW's own headers leave the attribute off some of these. */
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdll-attribute-on-redeclaration"
#endif
#define FI__KERNEL32 __declspec(dllimport)
FI__KERNEL32 fi__dword GetLastError(void);
FI__KERNEL32 int CloseHandle(void *handle);
FI__KERNEL32 int MultiByteToWideChar(unsigned page, fi__dword flags, const char *text, int size,
                                     wchar_t *wide, int room);
FI__KERNEL32 int WideCharToMultiByte(unsigned page, fi__dword flags, const wchar_t *wide, int size,
                                     char *text, int room, const char *stand_in, int *stood_in);
FI__KERNEL32 fi__dword GetEnvironmentVariableW(const wchar_t *name, wchar_t *value, fi__dword room);

FI__KERNEL32 void *CreateFileW(const wchar_t *path, fi__dword access, fi__dword sharing,
                               struct _SECURITY_ATTRIBUTES *security, fi__dword disposition,
                               fi__dword flags, void *model);
FI__KERNEL32 fi__dword GetFileType(void *file);
FI__KERNEL32 int GetFileInformationByHandle(void *file, struct _BY_HANDLE_FILE_INFORMATION *answer);
FI__KERNEL32 fi__dword GetFinalPathNameByHandleW(void *file, wchar_t *path, fi__dword room,
                                                 fi__dword flags);
FI__KERNEL32 int SetFileTime(void *file, const struct _FILETIME *created,
                             const struct _FILETIME *accessed, const struct _FILETIME *written);
FI__KERNEL32 int ReadFile(void *file, void *bytes, fi__dword size, fi__dword *read,
                          struct _OVERLAPPED *overlapped);
FI__KERNEL32 int WriteFile(void *file, const void *bytes, fi__dword size, fi__dword *written,
                           struct _OVERLAPPED *overlapped);
FI__KERNEL32 int FlushFileBuffers(void *file);
FI__KERNEL32 int MoveFileExW(const wchar_t *from, const wchar_t *to, fi__dword flags);
FI__KERNEL32 int CreateDirectoryW(const wchar_t *path, struct _SECURITY_ATTRIBUTES *security);
FI__KERNEL32 int DeleteFileW(const wchar_t *path);

FI__KERNEL32 void *VirtualAlloc(void *pages, size_t size, fi__dword action, fi__dword protection);
FI__KERNEL32 int VirtualFree(void *pages, size_t size, fi__dword action);

FI__KERNEL32 struct HINSTANCE__ *LoadLibraryExW(const wchar_t *name, void *unused, fi__dword flags);
FI__KERNEL32 int GetModuleHandleExW(fi__dword flags, const wchar_t *name,
                                    struct HINSTANCE__ **library);
FI__KERNEL32 fi__dword GetModuleFileNameW(struct HINSTANCE__ *library, wchar_t *path,
                                          fi__dword room);
typedef long long (*fi__procedure)();
FI__KERNEL32 fi__procedure GetProcAddress(struct HINSTANCE__ *library, const char *name);

FI__KERNEL32 void GetSystemTimeAsFileTime(struct _FILETIME *time);
FI__KERNEL32 int QueryPerformanceCounter(union _LARGE_INTEGER *ticks);
FI__KERNEL32 int QueryPerformanceFrequency(union _LARGE_INTEGER *ticks);
FI__KERNEL32 fi__dword GetCurrentProcessId(void);
FI__KERNEL32 fi__dword GetActiveProcessorCount(unsigned short group);
FI__KERNEL32 fi__dword WaitForSingleObject(void *handle, fi__dword ms);
FI__KERNEL32 void *CreateMutexW(struct _SECURITY_ATTRIBUTES *security, int is_held,
                                const wchar_t *name);
FI__KERNEL32 int ReleaseMutex(void *mutex);
FI__KERNEL32 void AcquireSRWLockExclusive(struct _RTL_SRWLOCK *lock);
FI__KERNEL32 void ReleaseSRWLockExclusive(struct _RTL_SRWLOCK *lock);
FI__KERNEL32 int InitOnceBeginInitialize(struct _RTL_RUN_ONCE *once, fi__dword flags,
                                         int *is_pending, void **context);
FI__KERNEL32 int InitOnceComplete(struct _RTL_RUN_ONCE *once, fi__dword flags, void *context);
#ifdef __clang__
#pragma clang diagnostic pop
#endif

#ifdef __cplusplus
}
#endif
#endif
