/* What differs between POSIX and Windows: locks, paths and files. */
#ifndef _WIN32
#define _POSIX_C_SOURCE 200809L
#endif

#include "provider.h"

#include <stdio.h>

#ifdef _WIN32
#include <windows.h>

void init_mutex(mutex *m) { InitializeSRWLock((SRWLOCK *)m); }
void destroy_mutex(mutex *m) { (void)m; }
void lock(mutex *m) { AcquireSRWLockExclusive((SRWLOCK *)m); }
void unlock(mutex *m) { ReleaseSRWLockExclusive((SRWLOCK *)m); }

const char *utf8_of(job *j, const ort_char *path) {
    int size = WideCharToMultiByte(CP_UTF8, 0, path, -1, NULL, 0, NULL, NULL);
    char *text = NEW(char, (size_t)size);
    WideCharToMultiByte(CP_UTF8, 0, path, -1, text, size, NULL, NULL);
    return text;
}

static void remove_file(void *path) { DeleteFileW((const wchar_t *)path); }

const char *temporary_file(job *j) {
    wchar_t folder[MAX_PATH + 1], *path = NEW(wchar_t, MAX_PATH);
    if (!GetTempPathW(MAX_PATH + 1, folder) || !GetTempFileNameW(folder, L"fi", 0, path))
        fail(j, ORT_FAIL, "cannot make a temporary file");
    defer(j, remove_file, path);
    return utf8_of(j, path);
}

static FILE *open_to_read(job *j, const char *path) {
    int size = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = NEW(wchar_t, (size_t)size);
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, size);
    return _wfopen(wide, L"rb");
}

#else
#include <unistd.h>

void init_mutex(mutex *m) { pthread_mutex_init(m, NULL); }
void destroy_mutex(mutex *m) { pthread_mutex_destroy(m); }
void lock(mutex *m) { pthread_mutex_lock(m); }
void unlock(mutex *m) { pthread_mutex_unlock(m); }

const char *utf8_of(job *j, const ort_char *path) { return (void)j, path; }

static void remove_file(void *path) { remove((const char *)path); }

const char *temporary_file(job *j) {
    const char *folder = getenv("TMPDIR");
    char *path = format(j, "%s/fastinfer-XXXXXX", folder && *folder ? folder : "/tmp");
    int file = mkstemp(path);
    if (file < 0) fail(j, ORT_FAIL, "cannot make the temporary file \"%s\"", path);
    close(file);
    defer(j, remove_file, path);
    return path;
}

static FILE *open_to_read(job *j, const char *path) { return (void)j, fopen(path, "rb"); }

#endif

static void close_file(void *file) { fclose((FILE *)file); }

const char *read_file(job *j, const char *path, size_t *size) {
    FILE *file = open_to_read(j, path);
    if (!file) fail(j, ORT_FAIL, "cannot open \"%s\"", path);
    defer(j, close_file, file);
    long end = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    if (end < 0 || end >= INT32_MAX) return NULL;
    char *bytes = NEW(char, *size = (size_t)end);
    if (fseek(file, 0, SEEK_SET) || fread(bytes, 1, *size, file) != *size)
        fail(j, ORT_FAIL, "cannot read \"%s\"", path);
    return bytes;
}
