/* Usage: cache_calls read|write FIRST COUNT SIZE. Uses the disk cache for records of SIZE bytes
   under COUNT keys. It prints its log, the keys that it hit, and how many names it listed.
   $DISK may be "full", "read-only", "fatal", which kills the process in mid-write, or "exposed",
   where all may write to whatever is about to be opened. */
#define _POSIX_C_SOURCE 200809L

#include "base/text.h"
#include "cuda/cache.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int __real_open(const char *path, int flags, mode_t mode);
ssize_t __real_write(int file, const void *bytes, size_t size);
struct dirent *__real_readdir(DIR *listing);

static int names_listed;

static bool disk_is(const char *state) {
    const char *chosen = getenv("DISK");
    return chosen && fi__equal_strings(chosen, state);
}

int __wrap_open(const char *path, int flags, mode_t mode) {
    if (disk_is("read-only") && flags & O_CREAT) return errno = EROFS, -1;
    if (disk_is("exposed")) chmod(path, 0777);
    int file = __real_open(path, flags, mode);
    assert(file < 0 || fcntl(file, F_GETFD) & FD_CLOEXEC);
    return file;
}

/* Each write is partial, so that a failure comes with some of the file written. */
ssize_t __wrap_write(int file, const void *bytes, size_t size) {
    bool has_begun = lseek(file, 0, SEEK_CUR) > 0;
    if (has_begun && disk_is("full")) return errno = ENOSPC, -1;
    if (has_begun && disk_is("fatal")) raise(SIGKILL);
    return __real_write(file, bytes, has_begun ? size : (size + 1) / 2);
}

struct dirent *__wrap_readdir(DIR *listing) {
    names_listed++;
    return __real_readdir(listing);
}

static void print_line(void *user, const char *line) {
    (void)user;
    puts(line);
}

static void use_cache(fi__job *job, void *data) {
    char **arguments = (char **)data;
    int first = atoi(arguments[2]), count = atoi(arguments[3]);
    size_t size = (size_t)atoi(arguments[4]);
    char *bytes = FI__NEW(job, char, size);
    fi__arena *arena = &job->scratch;
    fi__records records = {.arena = arena};
    for (int key = first; key < first + count; key++) {
        fi__record record = {FI__KERNEL_RECORD, (fi__key)key, memset(bytes, key, size), size};
        if (fi__equal_strings(arguments[1], "write")) {
            fi__cache_write(job, &records, record, 0);
            assert(fi__held_record(&records, record.kind, record.key));
            continue;
        }
        const char *found = fi__cache_read(job, &records, record.kind, record.key, 0);
        assert(!found || memcmp(found, bytes, size) == 0);
        if (found) printf("hit %d\n", key);
    }
    printf("listed %d\n", names_listed);
}

int main(int argc, char **argv) {
    const fi_options options = {.log = print_line};
    return argc != 5 || fi__attempt(&options, NULL, use_cache, argv) != FI_OK;
}
