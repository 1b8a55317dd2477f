/* Serves requests as a server would, from host memory to host memory, in fp16: serving MODEL.

   Each line of the standard input is a command, and is answered by a line of JSON. SHAPES has a
   word such as 1x3x64x64 for each input.

       prepare SHAPES
       run SHAPES
       threads COUNT RUNS SHAPES   each has a context, while one more loads and frees the model */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */

#include "fastinfer.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_TENSORS = 256, HEADER_BYTES = 16 };

typedef struct request {
    fi_tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
} request;

/* Since the program began. Any thread may add to them. */
static struct { long compiled, tuned, allocations, host_bytes, loads; } counts;

static const char *model_path;
static fi_model *model;

static void require(bool condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "serving: %s\n", otherwise);
    _Exit(EXIT_FAILURE);
}

/* ---- Counting ---- */

static void add(long *count, long amount) { __atomic_fetch_add(count, amount, __ATOMIC_RELAXED); }

static void *allocate(void *unused, size_t size) {
    (void)unused;
    long *header = (long *)malloc(HEADER_BYTES + size);
    if (!header) return NULL;
    add(&counts.allocations, 1);
    add(&counts.host_bytes, *header = (long)size);
    return (char *)header + HEADER_BYTES;
}

static void release(void *unused, void *memory) {
    (void)unused;
    long *header = (long *)(void *)((char *)memory - HEADER_BYTES);
    add(&counts.host_bytes, -*header);
    free(header);
}

static void count_line(void *unused, const char *line) {
    (void)unused;
    add(&counts.compiled, strncmp(line, "compiled ", strlen("compiled ")) == 0);
    add(&counts.tuned, strncmp(line, "tuned ", strlen("tuned ")) == 0);
}

static double clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static long resident_bytes(void) {
    char text[128] = "", *second;
    FILE *file = fopen("/proc/self/statm", "r");
    require(file && fgets(text, sizeof text, file), "cannot read /proc/self/statm");
    fclose(file);
    strtol(text, &second, 10);
    return strtol(second, NULL, 10) * sysconf(_SC_PAGESIZE);
}

/* By the driver's own count, which covers graphs and kernels too; 0 if it keeps none. */
static size_t used_gpu_bytes(void) {
    static int (*ask)(size_t * free_bytes, size_t * total_bytes);
    static bool has_looked;
    if (!has_looked) {
        int (*retain)(void **context, int device), (*enter)(void *context);
        void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL;
        *(void **)&ask = dlsym(driver, "cuMemGetInfo_v2");
        *(void **)&retain = dlsym(driver, "cuDevicePrimaryCtxRetain");
        *(void **)&enter = dlsym(driver, "cuCtxPushCurrent_v2");
        require(!ask || (!retain(&context, 0) && !enter(context)), "cannot use the GPU");
        has_looked = true;
    }
    size_t free_bytes = 0, total_bytes = 0;
    if (ask) ask(&free_bytes, &total_bytes);
    return total_bytes - free_bytes;
}

/* ---- Requests ---- */

static fi_model *load(void) {
    fi_error error;
    fi_options options = {0};
    options.precision = FI_PRECISION_FP16;
    options.allocator.allocate = allocate;
    options.allocator.release = release;
    options.log = count_line;
    fi_model *loaded = fi_load_file(model_path, &options, &error);
    require(loaded, error.message);
    require(fi_input_count(loaded) <= MOST_TENSORS && fi_output_count(loaded) <= MOST_TENSORS,
            "the model has too many inputs or outputs");
    return loaded;
}

static fi_context *create(fi_model *owner) {
    fi_error error;
    fi_context *context = fi_context_create(owner, NULL, &error);
    require(context, error.message);
    return context;
}

static char *next_word(void) {
    char *word = strtok(NULL, " \n");
    require(word, "a command is too short");
    return word;
}

/* Floats and bytes are noise. Other integers may be indices, and so are 0. */
static void read_input(fi_tensor *input, fi_type type) {
    input->type = type;
    input->rank = 0;
    for (char *rest = next_word(); *rest && input->rank < FI_MAX_RANK; rest += *rest != 0)
        input->shape[input->rank++] = strtol(rest, &rest, 10);
    free(input->data);
    input->data = calloc(fi_tensor_bytes(input) + 1, 1);
    require(input->data, "out of memory");
    uint32_t noise = 1;
    for (size_t i = 0, count = fi_tensor_bytes(input) / fi_type_size(type); i < count; i++) {
        noise = noise * 1664525u + 1013904223u;
        if (type == FI_F32) ((float *)input->data)[i] = (float)(noise >> 8) / (1 << 24);
        if (type == FI_U8) ((uint8_t *)input->data)[i] = (uint8_t)(noise >> 24);
    }
}

static void run(fi_context *context, request *r) {
    fi_error error;
    fi_run(context, r->inputs, fi_input_count(model), r->outputs, fi_output_count(model), &error);
    require(error.status == FI_OK, error.message);
}

/* ---- Threads ---- */

typedef struct worker {
    pthread_t thread;
    fi_model *model;
    request request;
    long runs, differing_runs; /* from its first */
    uint64_t first_digest;
} worker;

static long busy_workers;

static uint64_t digest_of(const fi_tensor *outputs) {
    uint64_t digest = 0;
    for (int i = 0; i < fi_output_count(model); i++)
        for (size_t at = 0, end = fi_tensor_bytes(&outputs[i]); at < end; at++)
            digest = (digest ^ ((const uint8_t *)outputs[i].data)[at]) * 0x100000001b3u;
    return digest;
}

static void *work(void *data) {
    worker *w = (worker *)data;
    fi_context *context = create(w->model);
    memset(w->request.outputs, 0, sizeof w->request.outputs);
    for (long turn = 0; turn < w->runs; turn++) {
        run(context, &w->request);
        uint64_t digest = digest_of(w->request.outputs);
        if (!turn) w->first_digest = digest;
        w->differing_runs += digest != w->first_digest;
    }
    fi_context_free(context);
    if (w->model == model) add(&busy_workers, -1);
    return NULL;
}

/* Returns how many runs differed. A passing model may tune otherwise, so its runs do not count. */
static long run_on_threads(const request *r, long count, long runs) {
    worker *workers = (worker *)calloc((size_t)count + 1, sizeof *workers),
           *passing = workers + count;
    require(workers, "out of memory");
    busy_workers = count;
    for (worker *w = workers; w <= passing; w++) {
        w->model = model;
        w->request = *r;
        w->runs = w == passing ? 2 : runs;
        require(w == passing || !pthread_create(&w->thread, NULL, work, w),
                "cannot start a thread");
    }
    do {
        passing->model = load();
        work(passing);
        fi_model_free(passing->model);
        counts.loads++;
    } while (__atomic_load_n(&busy_workers, __ATOMIC_RELAXED));
    long differing = 0;
    for (worker *w = workers; w < passing; w++) {
        pthread_join(w->thread, NULL);
        differing += w->first_digest == workers->first_digest ? w->differing_runs : runs;
    }
    free(workers);
    return differing;
}

/* ---- Commands ---- */

static void obey(char *line, fi_context *context, request *r) {
    const char *command = strtok(line, " \n");
    require(command, "a line is empty");
    long threads = strcmp(command, "threads") == 0 ? strtol(next_word(), NULL, 10) : 0;
    long runs = threads ? strtol(next_word(), NULL, 10) : 0, differing = 0;
    for (int i = 0; i < fi_input_count(model); i++)
        read_input(&r->inputs[i], fi_input_info(model, i)->type);

    double start_ms = clock_ms();
    if (strcmp(command, "prepare") == 0) {
        fi_error error;
        require(fi_prepare(context, r->inputs, fi_input_count(model), &error) == FI_OK,
                error.message);
    } else if (threads > 0) {
        differing = run_on_threads(r, threads, runs);
    } else {
        run(context, r);
    }
    double ms = clock_ms() - start_ms;

    fi_footprint held = fi_memory_held(model);
    printf("{\"ms\": %f, \"compiled\": %ld, \"tuned\": %ld, \"allocations\": %ld, "
           "\"host_bytes\": %ld, \"resident_bytes\": %ld, \"weight_bytes\": %zu, "
           "\"working_bytes\": %zu, \"pinned_bytes\": %zu, \"gpu_bytes\": %zu, "
           "\"differing_runs\": %ld, \"loads\": %ld}\n",
           ms, counts.compiled, counts.tuned, counts.allocations, counts.host_bytes,
           resident_bytes(), held.weight_bytes, held.working_bytes, held.pinned_bytes,
           used_gpu_bytes(), differing, counts.loads);
}

int main(int count, char **words) {
    static request r;
    static char line[16384];
    require(count == 2, "give a model, and commands on the standard input");
    model_path = words[1];
    model = load();
    fi_context *context = create(model);
    while (fgets(line, sizeof line, stdin)) obey(line, context, &r);
    for (int i = 0; i < fi_input_count(model); i++) free(r.inputs[i].data);
    fi_context_free(context);
    fi_model_free(model);
    return 0;
}
