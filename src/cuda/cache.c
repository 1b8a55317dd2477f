#include "cuda/cache.h"

#include "base/os.h"
#include "base/text.h"

#include <stdlib.h>

void fi__hold_record(fi__job *job, fi__records *records, fi__record record) {
    char *bytes = FI__KEEP(job, records->arena, char, record.size + 1);
    record.bytes = (const char *)memcpy(bytes, record.bytes, record.size);
    fi__table_put(job, records->arena, &records->by_key, record.key,
                  FI__COPY(job, records->arena, fi__record, &record, 1));
}

const char *fi__held_record(const fi__records *records, fi__record_kind kind, fi__key key) {
    const fi__record *record = (const fi__record *)fi__table_get(&records->by_key, key);
    return record && record->kind == kind ? record->bytes : NULL;
}

/* The folder that the options ask for, or "" for none. */
static const char *fi__cache_folder(fi__job *job) {
    const char *chosen =
        job->options->cache_dir ? job->options->cache_dir : getenv("FASTINFER_CACHE_DIR");
    if (chosen) return chosen;
    const char *users = fi__user_cache_folder(job);
    return users ? fi__format(job, "%s/fastinfer", users) : "";
}

static const char *fi__cache_path(fi__job *job, fi__key name) {
    const char *folder = fi__cache_folder(job);
    return *folder ? fi__format(job, "%s/%016llx", folder, (unsigned long long)name) : NULL;
}

const char *fi__cache_read(fi__job *job, fi__records *records, fi__record_kind kind, fi__key key,
                           int maker) {
    fi__key name = fi__mix(key, (uint64_t)maker);
    const char *path = fi__cache_path(job, name);
    fi__mapping file;
    if (!path || fi__map_file(path, &file)) return NULL;
    fi__cleanup mapped;
    fi__defer(job, &mapped, fi__unmap_file, &file);
    bool is_sound = file.size > sizeof(fi__key);
    if (is_sound) {
        fi__record record = {kind, key, (const char *)file.bytes, file.size - sizeof(fi__key)};
        fi__key checksum = fi__mix_bytes(name, record.bytes, record.size);
        is_sound = memcmp(&checksum, record.bytes + record.size, sizeof checksum) == 0;
        if (is_sound) fi__hold_record(job, records, record);
    }
    fi__undo(job);
    return is_sound ? fi__held_record(records, kind, key) : NULL;
}

void fi__cache_write(fi__job *job, fi__records *records, fi__record record, int maker) {
    fi__hold_record(job, records, record);
    fi__key name = fi__mix(record.key, (uint64_t)maker);
    const char *path = fi__cache_path(job, name);
    if (!path) return;
    fi__key checksum = fi__mix_bytes(name, record.bytes, record.size);
    const fi__mapping pieces[] = {{record.bytes, record.size}, {&checksum, sizeof checksum}};
    fi__make_private_folders(job, path);
    const char *fault = fi__replace_file(job, path, pieces, FI__COUNT(pieces), false);
    if (fault) fi__log(job, "cannot write %s: %s", path, fault);
}
