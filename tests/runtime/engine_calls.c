/* What only the C API can ask of engine and tuning files: engine_calls SCENARIO ENGINE SCRATCH.
   SCRATCH is a path to write to. */
#include "api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: failed: %s; the last error was \"%s\"\n", __FILE__,    \
                            __LINE__, #condition, error.message),                                  \
                    abort()))

typedef struct file {
    char bytes[1 << 14];
    size_t size;
} file;

static fi_error error;
static fi_options options = {.device = FI_DEVICE_CPU};
static file engine;
static const char *scratch_path;

static void read_file(const char *path, file *into) {
    FILE *from = fopen(path, "rb");
    CHECK(from);
    into->size = fread(into->bytes, 1, sizeof into->bytes, from);
    CHECK(feof(from) && fclose(from) == 0);
}

static bool scratch_holds(const file *expected) {
    file saved;
    read_file(scratch_path, &saved);
    return saved.size == expected->size && memcmp(saved.bytes, expected->bytes, saved.size) == 0;
}

/* The copy has no room after it, so the sanitizer sees any read past the end. */
static fi_status save_from_memory(size_t misalignment, size_t size) {
    char *copy = (char *)malloc(misalignment + size);
    memcpy(copy + misalignment, engine.bytes, size);
    fi_model *model = fi_load_memory(copy + misalignment, size, &options, &error);
    if (model) fi_save_engine(model, scratch_path, &error);
    fi_model_free(model);
    free(copy);
    return error.status;
}

static void any_address(void) {
    file aligned;
    CHECK(save_from_memory(0, engine.size) == FI_OK);
    read_file(scratch_path, &aligned);
    CHECK(aligned.size == engine.size && remove(scratch_path) == 0);
    CHECK(save_from_memory(3, engine.size) == FI_OK && scratch_holds(&aligned));
}

static void every_truncation(void) {
    for (size_t size = 1; size < engine.size; size++)
        CHECK(save_from_memory(0, size) == FI_ERROR_MODEL && strstr(error.message, "truncated"));
}

static void every_damaged_byte(void) {
    const size_t name_size = 10; /* without which it is only some other file */
    for (size_t at = 0; at < engine.size; at++) {
        char bit = (char)(1 << at % 8);
        engine.bytes[at] = (char)(engine.bytes[at] ^ bit);
        CHECK(save_from_memory(0, engine.size) == FI_ERROR_MODEL);
        CHECK(at < name_size || strstr(error.message, "damaged") ||
              strstr(error.message, "truncated"));
        engine.bytes[at] = (char)(engine.bytes[at] ^ bit);
    }
}

static fi_status (*const calls[])(fi_model *, const char *,
                                  fi_error *) = {fi_save_engine, fi_save_tuning, fi_load_tuning};
enum { CALL_COUNT = sizeof calls / sizeof *calls };

static void bad_arguments(void) {
    fi_model *model = fi_load_memory(engine.bytes, engine.size, &options, &error);
    CHECK(fi_load_tuning(model, scratch_path, &error) == FI_ERROR_FILE);
    CHECK(strstr(error.message, scratch_path));
    for (int i = 0; i < CALL_COUNT; i++) {
        CHECK(calls[i](NULL, scratch_path, &error) == FI_ERROR_ARGUMENT);
        CHECK(calls[i](model, NULL, &error) == FI_ERROR_ARGUMENT);
        CHECK(calls[i](model, "", NULL) == FI_ERROR_ARGUMENT);
    }
    fi_model_free(model);
}

static void *allocate_but_one(void *countdown, size_t size) {
    return (*(int *)countdown)-- ? malloc(size) : NULL;
}

static void release(void *countdown, void *memory) {
    (void)countdown;
    free(memory);
}

/* A lock that a failure left held would hang the second try. */
static void memory_runs_out(void) {
    int countdown = -1, failures = 0;
    options.allocator = (fi_allocator){allocate_but_one, release, &countdown};
    for (int refused = 0; countdown < 0; refused++) {
        countdown = refused;
        fi_model *model = fi_load_memory(engine.bytes, engine.size, &options, &error);
        CHECK(model || error.status == FI_ERROR_MEMORY);
        for (int i = 0; model && i < CALL_COUNT; i++) {
            if (calls[i](model, scratch_path, &error) == FI_OK) continue;
            CHECK(error.status == FI_ERROR_MEMORY);
            CHECK(calls[i](model, scratch_path, &error) == FI_OK);
            failures++;
        }
        fi_model_free(model);
    }
    CHECK(failures >= CALL_COUNT);
}

/* ---- Of tests/fixtures/b239093.engine ---- */

static bool is_only(fi_names names, const char *name) {
    return names.count == 1 && strcmp(names.items[0], name) == 0;
}

static void check_saved_controls(const fi_options *saved) {
    const fi_tactic_rule *rules = saved->tactic_rules;
    CHECK(saved->no_tuning && saved->portable && saved->tactic_rule_count == 2);
    CHECK(strcmp(rules[0].tactic, "wgmma") == 0 && !rules[0].node && rules[0].is_banned);
    CHECK(strcmp(rules[1].tactic, "mma") == 0 && strcmp(rules[1].node, "conv") == 0 &&
          !rules[1].is_banned);
    CHECK(is_only(saved->unfused_nodes, "y") && is_only(saved->fp32_nodes, "sum") &&
          is_only(saved->extra_outputs, "conv"));
    const fi_pixel_binding *image = saved->pixel_bindings;
    CHECK(saved->pixel_binding_count == 1 && strcmp(image->name, "image") == 0);
    CHECK(image->is_bgr && image->scale == 0.5f);
    for (int i = 0; i < 3; i++) CHECK(image->mean[i] == i + 1 && image->deviation[i] == 2 << i);
}

static void released_options(void) {
    fi_model *model = fi_load_memory(engine.bytes, engine.size, &options, &error);
    CHECK(model && fi_model_options(model)->precision == FI_PRECISION_FP16);
    check_saved_controls(fi_model_options(model));
    int64_t shape[FI_MAX_RANK], planned[] = {2, 5, 7, 3};
    CHECK(fi_saved_shape(model, 0, shape) == 4 && memcmp(shape, planned, sizeof planned) == 0);
    fi_model_free(model);
}

/* Only the precision is undone, and it stays so in an engine that is saved then. */
static void undone_precision(void) {
    options.precision = FI_PRECISION_TF32;
    CHECK(save_from_memory(0, engine.size) == FI_OK);
    options.precision = FI_PRECISION_DEFAULT;
    fi_model *model = fi_load_file(scratch_path, &options, &error);
    CHECK(model && fi_model_options(model)->precision == FI_PRECISION_DEFAULT);
    check_saved_controls(fi_model_options(model));
    fi_model_free(model);
}

#define SCENARIO(name)                                                                             \
    { #name, name }

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {SCENARIO(any_address),        SCENARIO(every_truncation),
                     SCENARIO(every_damaged_byte), SCENARIO(bad_arguments),
                     SCENARIO(memory_runs_out),    SCENARIO(released_options),
                     SCENARIO(undone_precision)};
    CHECK(argc == 4);
    read_file(argv[2], &engine);
    scratch_path = argv[3];
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) != 0) continue;
        scenarios[i].run();
        return EXIT_SUCCESS;
    }
    return EXIT_FAILURE;
}
