#include "cuda/cache.h"

#include "base/os.h"
#include "base/text.h"

#include <stdlib.h>

const char *fi__cache_folder(fi__job *job) {
    const char *chosen =
        job->options->cache_dir ? job->options->cache_dir : getenv("FASTINFER_CACHE_DIR");
    if (chosen) return chosen;
    const char *users = fi__user_cache_folder(job);
    return users ? fi__format(job, "%s/fastinfer", users) : "";
}

static const char *fi__cache_path(fi__job *job, fi__key key) {
    const char *folder = fi__cache_folder(job);
    return *folder ? fi__format(job, "%s/%016llx", folder, (unsigned long long)key) : NULL;
}

const char *fi__cache_read(fi__job *job, fi__key key) {
    const char *path = fi__cache_path(job, key);
    fi__mapping file;
    if (!path || fi__map_file(path, &file)) return NULL;
    fi__cleanup mapped;
    fi__defer(job, &mapped, fi__unmap_file, &file);
    char *payload = NULL;
    if (file.size > sizeof(fi__key)) {
        size_t size = file.size - sizeof(fi__key);
        fi__key checksum = fi__mix_bytes(key, file.bytes, size);
        if (memcmp(&checksum, (const char *)file.bytes + size, sizeof checksum) == 0)
            payload = (char *)memcpy(FI__NEW(job, char, size + 1), file.bytes, size);
    }
    fi__undo(job);
    return payload;
}

void fi__cache_write(fi__job *job, fi__key key, const void *bytes, size_t size) {
    const char *path = fi__cache_path(job, key);
    if (!path) return;
    fi__key checksum = fi__mix_bytes(key, bytes, size);
    char *contents = (char *)memcpy(FI__NEW(job, char, size + sizeof checksum), bytes, size);
    memcpy(contents + size, &checksum, sizeof checksum);
    if (!fi__replace_file(job, path, contents, size + sizeof checksum))
        fi__log(job, "cannot write %s", path);
}
