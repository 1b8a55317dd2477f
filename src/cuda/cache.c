#include "cuda/cache.h"

#include "base/os.h"
#include "base/text.h"

#include <stdlib.h>
#include <time.h>

/* An entry's name is 16 hexadecimal digits and this. Nothing else in the folder is ours. */
#define FI__CACHE_SUFFIX ".fastinfer-cache"

enum {
    FI__CACHE_NAME_DIGITS = 16,
    FI__DEFAULT_CACHE_MIB = 256,
    FI__DISK_BLOCK_BYTES = 4096,
    FI__SWEEPS_TO_FILL = 8, /* a sweep makes room for this fraction of the limit */
    FI__DRAFT_LIFE_SECONDS = 3600
};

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

/* ---- The folder ---- */

/* NULL if there is to be no cache. */
static const char *fi__named_cache_folder(fi__job *job) {
    const char *chosen = job->options->cache_dir;
    if (!chosen) chosen = fi__variable(job, "FASTINFER_CACHE_DIR");
    if (chosen) return *chosen ? chosen : NULL;
    const char *users = fi__user_cache_folder(job);
    return users ? fi__format(job, "%s/fastinfer", users) : NULL;
}

/* Where the entries go, or NULL. Asked at each use, since the folder may be deleted and made again
   by anyone. */
static const char *fi__cache_folder(fi__job *job, fi__records *records) {
    const char *folder = fi__named_cache_folder(job);
    const char *fault = folder ? fi__choose_private_folder(job, &folder) : NULL;
    if (fault && !records->distrusts_disk)
        fi__log(job, "not using the cache in %s: %s", folder, fault);
    records->distrusts_disk = fault != NULL;
    return fault ? NULL : folder;
}

static const char *fi__cache_path(fi__job *job, const char *folder, fi__key name) {
    return fi__format(job, "%s/%016llx" FI__CACHE_SUFFIX, folder, (unsigned long long)name);
}

/* ---- Its size ---- */

static int64_t fi__cache_limit(fi__job *job) {
    const char *chosen = fi__variable(job, "FASTINFER_CACHE_MIB");
    int64_t mib = FI__DEFAULT_CACHE_MIB;
    if (chosen && *chosen) {
        if (!chosen[strspn(chosen, "0123456789")]) mib = strtoll(chosen, NULL, 10);
        else fi__log(job, "ignoring FASTINFER_CACHE_MIB=%s, which is not a whole number", chosen);
    }
    return FI__MIN(mib, INT32_MAX) << 20;
}

static int64_t fi__space_on_disk(int64_t size) {
    return fi__round_up(FI__MAX(size, 1), FI__DISK_BLOCK_BYTES);
}

typedef struct fi__cache_file {
    const char *path;
    fi__file_facts facts;
    bool is_draft;
} fi__cache_file;

typedef FI__ARRAY(fi__cache_file) fi__cache_files;

static int fi__compare_latest_use(const void *a, const void *b) {
    int64_t first = ((const fi__cache_file *)a)->facts.touched;
    int64_t second = ((const fi__cache_file *)b)->facts.touched;
    return (first < second) - (first > second);
}

/* Our entries and their drafts, the most recently used first. */
static fi__cache_files fi__list_cache(fi__job *job, const char *folder) {
    fi__cache_files files = FI__ZERO;
    fi__paths names = fi__list_folder(job, folder);
    FI__EACH (const char *, name, names) {
        if (strspn(*name, "0123456789abcdef") != FI__CACHE_NAME_DIGITS) continue;
        const char *suffix = *name + FI__CACHE_NAME_DIGITS;
        fi__cache_file file = FI__ZERO;
        file.is_draft = fi__is_draft_of(suffix, FI__CACHE_SUFFIX);
        if (!file.is_draft && !fi__equal_strings(suffix, FI__CACHE_SUFFIX)) continue;
        file.path = fi__format(job, "%s/%s", folder, *name);
        if (fi__examine_file(file.path, &file.facts) && file.facts.is_regular)
            FI__PUSH(job, files, file);
    }
    FI__SORT(files, fi__compare_latest_use);
    return files;
}

/* Needs no lock: whoever loses a file to it has only a miss, or a write that fails. */
static void fi__sweep_cache(fi__job *job, const char *folder, int64_t bytes_to_keep) {
    fi__scratch_scope listing;
    fi__begin_scratch_scope(job, &listing);
    fi__cache_files files = fi__list_cache(job, folder);
    int64_t now = (int64_t)time(NULL);
    FI__EACH (fi__cache_file, file, files) {
        bool is_abandoned = file->is_draft && file->facts.touched < now - FI__DRAFT_LIFE_SECONDS;
        if (!is_abandoned) bytes_to_keep -= fi__space_on_disk(file->facts.size);
        if (is_abandoned || bytes_to_keep < 0) fi__remove_file(file->path);
    }
    fi__undo(job);
}

/* A sweep reads the whole folder, so it makes room for many writes. Returns false if the entry is
   larger than the whole cache. */
static bool fi__make_cache_room(fi__job *job, fi__records *records, const char *folder,
                                size_t size) {
    int64_t needed = fi__space_on_disk((int64_t)size);
    if (needed > records->room_on_disk) {
        int64_t limit = fi__cache_limit(job), room = FI__MAX(needed, limit / FI__SWEEPS_TO_FILL);
        if (room > limit) return false;
        fi__sweep_cache(job, folder, limit - room);
        records->room_on_disk = room;
    }
    records->room_on_disk -= needed;
    return true;
}

/* ---- Entries: a record's bytes, and then their checksum ---- */

static bool fi__is_sound_entry(fi__key name, fi__blob file) {
    if (file.size <= sizeof(fi__key)) return false;
    size_t size = file.size - sizeof(fi__key);
    fi__key checksum = fi__mix_bytes(name, file.bytes, size);
    return memcmp(&checksum, (const char *)file.bytes + size, sizeof checksum) == 0;
}

/* Holds `record` with the entry's bytes. Returns NULL, or why it cannot. */
static const char *fi__read_entry(fi__job *job, fi__records *records, fi__record record,
                                  fi__key name, const char *path) {
    fi__blob file;
    const char *fault = fi__read_private_file(job, path, &file);
    if (fault) return fault;
    bool is_sound = fi__is_sound_entry(name, file);
    if (is_sound) {
        record.bytes = (const char *)file.bytes;
        record.size = file.size - sizeof(fi__key);
        fi__hold_record(job, records, record);
    }
    fi__release_block(job->options, &job->scratch, (void *)file.bytes);
    return is_sound ? NULL : "it is damaged";
}

const char *fi__cache_read(fi__job *job, fi__records *records, fi__record_kind kind, fi__key key,
                           int maker) {
    const char *folder = fi__cache_folder(job, records);
    if (!folder) return NULL;
    fi__key name = fi__mix(key, (uint64_t)maker);
    const char *path = fi__cache_path(job, folder, name);
    fi__file_facts facts;
    if (!fi__examine_file(path, &facts)) return NULL;
    fi__record record = {kind, key, NULL, 0};
    const char *fault = fi__read_entry(job, records, record, name, path);
    if (fault) fi__log(job, "not using %s: %s", path, fault);
    else fi__touch_file(path);
    return fault ? NULL : fi__held_record(records, kind, key);
}

void fi__cache_write(fi__job *job, fi__records *records, fi__record record, int maker) {
    fi__hold_record(job, records, record);
    const char *folder = fi__cache_folder(job, records);
    if (!folder) return;
    fi__key name = fi__mix(record.key, (uint64_t)maker);
    const char *path = fi__cache_path(job, folder, name);
    fi__make_private_folders(job, path);
    fi__key checksum = fi__mix_bytes(name, record.bytes, record.size);
    const fi__blob pieces[] = {{record.bytes, record.size}, {&checksum, sizeof checksum}};
    const char *fault = fi__make_cache_room(job, records, folder, record.size + sizeof checksum)
                            ? fi__replace_private_file(job, path, pieces, FI__COUNT(pieces))
                            : "it is larger than FASTINFER_CACHE_MIB allows";
    if (fault) fi__log(job, "cannot write %s: %s", path, fault);
}
