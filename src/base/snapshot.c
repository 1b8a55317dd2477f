#include "base/snapshot.h"

#include "base/text.h"

/* Files are copied at first, up to this many bytes in all. */
#define FI__MOST_COPIED_BYTES ((size_t)2 << 30)

enum { FI__FEWEST_CHUNKS_FOR_A_THREAD = 16, FI__MOST_READERS = 16 };

/* The last two are in memory. */
typedef enum fi__chunk_state {
    FI__UNREAD,
    FI__IN_FILE,
    FI__EVICTABLE,
    FI__RESIDENT
} fi__chunk_state;

typedef struct fi__chunk {
    fi__checksum sum;
    fi__chunk_state state;
} fi__chunk;

struct fi__snapshot_file {
    const char *path;
    fi__file disk; /* While it is open, deleting it or renaming over it does no harm. */
    char *pages;
    fi__chunk *chunks;
};

/* The chunks from `first` up to `end`. */
typedef struct fi__extent {
    fi__snapshot_file *file; /* NULL for ordinary memory, which has none */
    size_t first, end;
} fi__extent;

static size_t fi__chunks_in(size_t bytes) {
    return (bytes + FI__CHUNK_BYTES - 1) / FI__CHUNK_BYTES;
}
static size_t fi__bytes_in(fi__extent c) { return (c.end - c.first) * FI__CHUNK_BYTES; }
static char *fi__pages_of(fi__extent c) { return c.file->pages + c.first * FI__CHUNK_BYTES; }

static fi__extent fi__whole_extent(fi__snapshot_file *file) {
    fi__extent all = {file, 0, fi__chunks_in(file->disk.size)};
    return all;
}

static fi__extent fi__extent_of(const fi__snapshot *snapshot, fi__blob blob) {
    fi__extent found = FI__ZERO;
    if (!snapshot || snapshot->is_whole || !blob.size) return found;
    uintptr_t address = (uintptr_t)blob.bytes;
    for (int low = 0, high = snapshot->files.count; low < high && !found.file;) {
        int middle = low + (high - low) / 2;
        fi__snapshot_file *file = snapshot->files.items[middle];
        size_t offset = address - (uintptr_t)file->pages;
        fi__extent under = {file, offset / FI__CHUNK_BYTES, fi__chunks_in(offset + blob.size)};
        if (offset < file->disk.size) found = under;
        else if (address < (uintptr_t)file->pages) low = middle + 1;
        else high = middle;
    }
    return found;
}

/* Takes off `rest` its next run of chunks that are in `state`. False if there is none. */
static bool fi__take_run(fi__extent *rest, fi__chunk_state state, fi__extent *run) {
    while (rest->first < rest->end && rest->file->chunks[rest->first].state != state) rest->first++;
    *run = *rest;
    while (rest->first < rest->end && rest->file->chunks[rest->first].state == state) rest->first++;
    run->end = rest->first;
    return run->first < run->end;
}

static void fi__mark_extent(fi__extent c, fi__chunk_state state) {
    for (size_t i = c.first; i < c.end; i++)
        if (c.file->chunks[i].state != FI__RESIDENT) c.file->chunks[i].state = state;
}

/* ---- Reading chunks, on several threads ---- */

typedef struct fi__chunk_reading {
    fi__extent chunks;
    fi__file file;
    char *to;
    bool only_sums; /* and so `to` has room for just one chunk for each reader */
    int readers;
    const char *faults[FI__MOST_READERS];
} fi__chunk_reading;

static const char *fi__read_chunk(const fi__chunk_reading *r, size_t index, char *to) {
    const fi__snapshot_file *file = r->chunks.file;
    fi__chunk *chunk = &file->chunks[index];
    size_t offset = index * FI__CHUNK_BYTES;
    size_t size = FI__MIN(file->disk.size - offset, (size_t)FI__CHUNK_BYTES);
    if (chunk->state >= FI__EVICTABLE) {
        memcpy(to, file->pages + offset, size);
        return NULL;
    }
    /* Its checksum and its fresh pages are zeros already. */
    if (chunk->state == FI__UNREAD && fi__is_hole(&r->file, offset, size)) return NULL;
    const char *fault = fi__read_at(&r->file, offset, to, size);
    if (fault) return fault;
    fi__checksum zero = FI__ZERO, sum = fi__sum_bytes(zero, to, size);
    if (chunk->state == FI__UNREAD) chunk->sum = sum;
    return memcmp(&sum, &chunk->sum, sizeof sum) == 0 ? NULL : "it has been overwritten";
}

static void fi__read_share(void *data, int reader) {
    fi__chunk_reading *r = (fi__chunk_reading *)data;
    size_t count = r->chunks.end - r->chunks.first, me = (size_t)reader, all = (size_t)r->readers;
    const char *fault = NULL;
    for (size_t i = count * me / all; i < count * (me + 1) / all && !fault; i++)
        fault = fi__read_chunk(r, r->chunks.first + i,
                               r->to + (r->only_sums ? me : i) * FI__CHUNK_BYTES);
    r->faults[reader] = fault;
}

/* With no `to`, only their checksums are taken. Returns NULL, or why it cannot. */
static const char *fi__read_extent(fi__job *job, fi__extent c, char *to) {
    size_t readers = 1 + (c.end - c.first - 1) / FI__FEWEST_CHUNKS_FOR_A_THREAD;
    readers = FI__MIN(readers, (size_t)FI__MOST_READERS);
    char *sink =
        to ? NULL : (char *)fi__allocate_block(job, &job->scratch, readers * FI__CHUNK_BYTES);
    fi__chunk_reading r = {c, c.file->disk, to ? to : sink, !to, (int)readers, FI__ZERO};
    fi__extent rest = c, in_file;
    bool reopens = !r.file.is_open && fi__take_run(&rest, FI__IN_FILE, &in_file);
    const char *fault = reopens ? fi__open_file(c.file->path, &r.file) : NULL;
    if (!fault) fi__in_parallel(job, NULL, r.readers, fi__read_share, &r);
    if (reopens) fi__close_file(&r.file);
    fi__release_block(job->options, &job->scratch, sink);
    for (int i = 0; i < r.readers && !fault; i++) fault = r.faults[i];
    return fault;
}

static void fi__read_again(fi__job *job, fi__extent c, char *to) {
    const char *fault = fi__read_extent(job, c, to);
    if (!fault) return;
    job->snapshot->has_changed = true;
    fi__fail(job, FI_ERROR_FILE,
             "the file \"%s\" has changed since the model was loaded (%s), and the model is too "
             "large to keep a copy of it: load the model again",
             c.file->path, fault);
}

static char *fi__commit_extent(fi__job *job, fi__extent c) {
    if (!fi__commit_pages(fi__pages_of(c), fi__bytes_in(c)))
        fi__fail(job, FI_ERROR_MEMORY, "out of host memory, asking for %zu bytes", fi__bytes_in(c));
    return fi__pages_of(c);
}

/* ---- Taking one ---- */

void fi__init_snapshot(fi__snapshot *snapshot, fi__arena *arena) {
    memset(snapshot, 0, sizeof *snapshot);
    snapshot->arena = arena;
    fi__mutex_init(&snapshot->lock);
}

/* From then on, freeing the snapshot closes its file. */
static void fi__place_file(fi__job *job, fi__snapshot *snapshot, fi__snapshot_file *file) {
    fi__extent all = fi__whole_extent(file);
    file->chunks = FI__KEEP(job, snapshot->arena, fi__chunk, all.end);
    FI__RESERVE(job, snapshot->arena, snapshot->files, snapshot->files.count + 1);
    file->pages = (char *)fi__reserve_pages(fi__bytes_in(all));
    if (!file->pages)
        fi__fail(job, FI_ERROR_MEMORY, "out of addresses for %zu bytes", file->disk.size);
    fi__snapshot_file **place = snapshot->files.items + snapshot->files.count++;
    for (; place > snapshot->files.items && (uintptr_t)place[-1]->pages < (uintptr_t)file->pages;
         place--)
        *place = place[-1];
    *place = file;
    snapshot->bytes += file->disk.size;
}

static const char *fi__read_first_time(fi__job *job, fi__snapshot_file *file) {
    fi__extent all = fi__whole_extent(file);
    fi__chunk_state state = all.end == 1                                    ? FI__RESIDENT
                            : job->snapshot->bytes <= FI__MOST_COPIED_BYTES ? FI__EVICTABLE
                                                                            : FI__IN_FILE;
    const char *fault =
        fi__read_extent(job, all, state == FI__IN_FILE ? NULL : fi__commit_extent(job, all));
    if (fi__was_written_since_opening(&file->disk)) return "it changed while it was being read";
    fi__mark_extent(all, state);
    if (state == FI__RESIDENT || !fi__can_stay_open(&file->disk)) fi__close_file(&file->disk);
    return fault;
}

const char *fi__add_to_snapshot(fi__job *job, const char *path, fi__blob *contents) {
    fi__snapshot *snapshot = job->snapshot;
    fi__snapshot_file *file = FI__KEEP(job, snapshot->arena, fi__snapshot_file, 1);
    const char *real_path = fi__real_path(job, path); /* the working folder may change */
    file->path = fi__keep_string(job, snapshot->arena, real_path ? real_path : path);
    const char *fault = fi__open_file(path, &file->disk);
    contents->bytes = "";
    contents->size = file->disk.size;
    if (fault || !contents->size) return fi__close_file(&file->disk), fault;
    fi__cleanup opened;
    fi__defer(job, &opened, fi__close_file, &file->disk);
    fi__place_file(job, snapshot, file);
    fi__dismiss(job);
    contents->bytes = file->pages;
    return fi__read_first_time(job, file);
}

void fi__finish_snapshot(fi__job *job) {
    fi__snapshot *snapshot = job->snapshot;
    snapshot->is_whole = snapshot->bytes <= FI__LARGEST_SMALL_SNAPSHOT;
    FI__EACH (fi__snapshot_file *, file, snapshot->files)
        if (snapshot->is_whole) fi__close_file(&(*file)->disk);
}

void fi__free_snapshot(void *data) {
    fi__snapshot *snapshot = (fi__snapshot *)data;
    FI__EACH (fi__snapshot_file *, file, snapshot->files) {
        fi__close_file(&(*file)->disk);
        fi__release_pages((*file)->pages, fi__bytes_in(fi__whole_extent(*file)));
    }
    fi__mutex_destroy(&snapshot->lock);
}

/* ---- Reading ---- */

static void fi__bring_in(fi__job *job, fi__blob blob, fi__chunk_state state) {
    fi__extent all = fi__extent_of(job->snapshot, blob), rest = all, run;
    if (!all.file) return;
    fi__cleanup locked;
    fi__lock(job, &locked, &job->snapshot->lock);
    while (fi__take_run(&rest, FI__IN_FILE, &run))
        fi__read_again(job, run, fi__commit_extent(job, run));
    fi__mark_extent(all, state);
    fi__undo(job);
}

const void *fi__page_in(fi__job *job, const void *bytes, size_t size) {
    fi__blob blob = {bytes, size};
    fi__bring_in(job, blob, FI__RESIDENT);
    return bytes;
}

void fi__page_in_evictable(fi__job *job, fi__blob blob) { fi__bring_in(job, blob, FI__EVICTABLE); }

bool fi__stays_in_memory(fi__job *job, fi__blob blob) {
    fi__extent c = fi__extent_of(job->snapshot, blob);
    if (!c.file) return true;
    fi__mutex_lock(&job->snapshot->lock);
    while (c.first < c.end && c.file->chunks[c.first].state == FI__RESIDENT) c.first++;
    fi__mutex_unlock(&job->snapshot->lock);
    return c.first == c.end;
}

fi__blob fi__copy_piece(fi__job *job, fi__blob *rest, char *buffer) {
    fi__extent c = fi__extent_of(job->snapshot, *rest);
    c.end = FI__MIN(c.end, c.first + FI__PIECE_BYTES / FI__CHUNK_BYTES);
    fi__cleanup locked;
    fi__lock(job, &locked, &job->snapshot->lock);
    fi__read_again(job, c, buffer);
    fi__undo(job);
    size_t skipped = (size_t)((const char *)rest->bytes - fi__pages_of(c));
    fi__blob piece = {buffer + skipped, FI__MIN(rest->size, fi__bytes_in(c) - skipped)};
    rest->bytes = (const char *)rest->bytes + piece.size;
    rest->size -= piece.size;
    return piece;
}

fi__checksum fi__checksum_of(fi__job *job, fi__blob start) {
    fi__extent c = fi__extent_of(job->snapshot, start);
    fi__checksum sum = FI__ZERO;
    size_t whole = c.file ? start.size / FI__CHUNK_BYTES : 0, done = whole * FI__CHUNK_BYTES;
    for (size_t i = 0; i < whole; i++)
        sum = fi__join_checksums(sum, c.file->chunks[i].sum, FI__CHUNK_BYTES);
    size_t left = start.size - done;
    return fi__sum_bytes(sum, fi__page_in(job, (const char *)start.bytes + done, left), left);
}

/* The copy stays if it is known to be the only one. */
static void fi__evict_file(fi__snapshot_file *file) {
    if (file->disk.is_open && fi__was_written_since_opening(&file->disk)) return;
    for (fi__extent rest = fi__whole_extent(file), run; fi__take_run(&rest, FI__EVICTABLE, &run);) {
        fi__decommit_pages(fi__pages_of(run), fi__bytes_in(run));
        fi__mark_extent(run, FI__IN_FILE);
    }
}

void fi__evict_snapshot(fi__job *job) {
    fi__snapshot *snapshot = job->snapshot;
    if (!snapshot || snapshot->is_whole) return;
    fi__mutex_lock(&snapshot->lock);
    if (!snapshot->is_evicted)
        FI__EACH (fi__snapshot_file *, file, snapshot->files) fi__evict_file(*file);
    snapshot->is_evicted = true;
    fi__mutex_unlock(&snapshot->lock);
}

bool fi__files_have_changed(fi__job *job) {
    if (!job->snapshot || job->snapshot->is_whole) return false;
    fi__mutex_lock(&job->snapshot->lock);
    bool has_changed = job->snapshot->has_changed;
    fi__mutex_unlock(&job->snapshot->lock);
    return has_changed;
}
