#include "base/os.h"

#include "base/text.h"

/* ---- Paths ---- */

static bool fi__is_separator(char c) { return c == '/' || c == FI__ON_SYSTEM('/', '\\'); }
static bool fi__ends_drive(char c) { return c == ':' && FI__ON_SYSTEM(false, true); }

const char *fi__folder_of(fi__job *job, const char *path) {
    int end = (int)strlen(path);
    while (end && !fi__is_separator(path[end - 1])) end--;
    if (!end) return *path && fi__ends_drive(path[1]) ? fi__format(job, "%.2s.", path) : ".";
    bool is_root = end == 1 || fi__ends_drive(path[end - 2]);
    return fi__format(job, "%.*s", is_root ? end : end - 1, path);
}

static void fi__add_matches(fi__job *job, fi__paths *found, const char *folder,
                            const char *pattern) {
    int length = (int)strcspn(pattern, "/");
    const char *part = fi__format(job, "%.*s", length, pattern);
    bool is_literal = !strchr(part, '*');
    fi__paths names = {&part, 1, 1};
    if (!is_literal) names = fi__list_folder(job, folder);
    FI__EACH (const char *, name, names) {
        if (!fi__matches(*name, part)) continue;
        const char *path = fi__format(job, "%s/%s", folder, *name);
        fi__file_facts facts;
        if (pattern[length]) fi__add_matches(job, found, path, pattern + length + 1);
        else if (!is_literal || fi__examine_file(path, &facts)) FI__PUSH(job, *found, path);
    }
}

fi__paths fi__find_files(fi__job *job, const char *folder, const char *pattern) {
    fi__paths found = FI__ZERO;
    fi__add_matches(job, &found, folder, pattern);
    return found;
}

fi__paths fi__listed_paths(fi__job *job, const char *variable) {
    const char *separator = FI__ON_SYSTEM(":", ";"), *rest = fi__variable(job, variable);
    fi__paths paths = FI__ZERO;
    while (rest && *(rest += strspn(rest, separator))) {
        int length = (int)strcspn(rest, separator);
        FI__PUSH(job, paths, fi__format(job, "%.*s", length, rest));
        rest += length;
    }
    return paths;
}

/* ---- Files ---- */

const char *fi__read_private_file(fi__job *job, const char *path, fi__blob *contents) {
    fi__file file = FI__ZERO;
    const char *fault = fi__open_private_file(job, path, &file);
    if (fault) return fault;
    fi__cleanup opened;
    fi__defer(job, &opened, fi__close_file, &file);
    void *bytes = fi__allocate_block(job, &job->scratch, file.size);
    fault = fi__read_at(&file, 0, bytes, file.size);
    fi__undo(job);
    contents->bytes = bytes;
    contents->size = file.size;
    return fault;
}

void fi__discard_draft(void *data) {
    fi__draft_file *draft = (fi__draft_file *)data;
    fi__close_file(&draft->file);
    if (draft->name) fi__remove_file(draft->name);
}

const char *fi__replace_private_file(fi__job *job, const char *path, const fi__blob *pieces,
                                     int count) {
    fi__draft_file draft = {path, 0, true, false, NULL, FI__ZERO};
    for (int i = 0; i < count; i++) draft.size += pieces[i].size;
    fi__cleanup drafted;
    fi__defer(job, &drafted, fi__discard_draft, &draft);
    const char *fault = fi__create_draft(job, &draft);
    for (int i = 0; i < count && !fault; i++) fault = fi__append_to_draft(&draft, pieces[i]);
    if (!fault) fault = fi__publish_draft(job, &draft);
    fi__undo(job);
    return fault;
}

/* The file's name, and then numbers with a dot before each. */
bool fi__is_draft_of(const char *name, const char *file) {
    if (!fi__starts_with(name, file)) return false;
    const char *numbers = name + strlen(file);
    return fi__matches(numbers, ".*.*") && !numbers[strspn(numbers, ".0123456789abcdefABCDEFx")];
}

/* ---- Threads ---- */

/* Compilers recurse deeply. */
enum { FI__THREAD_STACK_BYTES = 64 << 20 };

void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex) {
    fi__mutex_lock(mutex);
    fi__defer(job, cleanup, fi__mutex_unlock, mutex);
}

void fi__open_queue(fi__queue *queue, void (*work)(void *data, int index), void *data) {
    memset(queue, 0, sizeof *queue);
    queue->work = work;
    queue->data = data;
    fi__mutex_init(&queue->mutex);
}

/* Returns the index that it did, or -1 if none was left, which it also notes in `has_ended`. */
static int fi__work_once(fi__queue *queue, bool *has_ended) {
    fi__mutex_lock(&queue->mutex);
    int index = queue->next < queue->count ? queue->next++ : -1;
    *has_ended = index < 0;
    fi__mutex_unlock(&queue->mutex);
    if (index >= 0) queue->work(queue->data, index);
    return index;
}

static void fi__work_until_done(void *data) {
    fi__worker *worker = (fi__worker *)data;
    while (fi__work_once(worker->queue, &worker->has_ended) >= 0) continue;
}

static void fi__join_worker(fi__worker *worker) {
    if (worker->queue) fi__join_thread(&worker->thread);
    worker->queue = NULL;
}

void fi__extend_queue(fi__queue *queue, int count) {
    fi__mutex_lock(&queue->mutex);
    queue->count = count;
    int left = count - queue->next,
        wanted = left > 1 ? FI__MIN(fi__processor_count(), left) - 1 : 0;
    for (int i = 0; i < FI__MIN(wanted, (int)FI__MOST_THREADS); i++) {
        fi__worker *worker = &queue->workers[i];
        if (worker->queue && !worker->has_ended) continue;
        fi__join_worker(worker);
        worker->queue = queue;
        worker->has_ended = false;
        worker->thread.work = fi__work_until_done;
        worker->thread.data = worker;
        worker->thread.stack_bytes = FI__THREAD_STACK_BYTES;
        if (fi__start_thread(&worker->thread)) continue;
        worker->queue = NULL;
        break;
    }
    fi__mutex_unlock(&queue->mutex);
}

void fi__finish_queue(const fi__job *job, const char *stage, fi__queue *queue) {
    bool has_ended;
    for (int index; (index = fi__work_once(queue, &has_ended)) >= 0;)
        if (stage) fi__progress(job, stage, index, queue->count);
    for (int i = 0; i < FI__MOST_THREADS; i++) fi__join_worker(&queue->workers[i]);
    if (stage) fi__progress(job, stage, queue->count, queue->count);
}

void fi__close_queue(fi__queue *queue) {
    fi__extend_queue(queue, 0);
    for (int i = 0; i < FI__MOST_THREADS; i++) fi__join_worker(&queue->workers[i]);
    fi__mutex_destroy(&queue->mutex);
}

void fi__in_parallel(const fi__job *job, const char *stage, int count,
                     void (*work)(void *data, int index), void *data) {
    fi__queue queue;
    fi__open_queue(&queue, work, data);
    fi__extend_queue(&queue, count);
    fi__finish_queue(job, stage, &queue);
    fi__close_queue(&queue);
}
