/* The command-line program, which uses only the public API. From the top of the repository, give
   every .c file in this folder to one `cc -I. ... -lm` or `nvcc -I. ...` command. */
#ifndef CLI_H
#define CLI_H

#include "fastinfer.h"

#include <stdio.h>

#define NO_RETURN __attribute__((noreturn))
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* ---- main.c: the commands ---- */

enum { EXIT_USAGE = 2 };

NO_RETURN void quit(int status); /* frees everything first */

/* ---- flags.c: the command line ---- */

typedef enum cli_command { RUN = 1, BENCH = 2, PROFILE = 4, INSPECT = 8 } cli_command;

/* A flag that was not given is NULL or false. */
typedef struct cli_flags {
    cli_command command;
    const char *model;
    const char *input_dir, *output_dir, *summary_file, *layer_file;
    const char *device, *duration, *seed, *architecture, *tactic;
    bool fp16, bf16, no_tf32, no_tuning, portable, verbose, help, version;

    /* What `device`, `duration` and `seed` mean. */
    int device_number;
    bool cpu_if_no_gpu;
    double seconds;
    uint64_t seed_number;
} cli_flags;

cli_flags parse_flags(int argc, char **argv);

/* ---- tensors.c: a model's inputs and outputs ---- */

size_t checked_bytes(const fi_tensor *tensor, const char *subject); /* fails on overflow */
fi_tensor *read_inputs(const fi_model *model, const char *folder);
fi_tensor *generate_inputs(const fi_model *model);
void write_outputs(const fi_model *model, const fi_tensor *outputs, const char *folder);

/* ---- npy.c: NumPy's file format ---- */

/* A file of opaque single bytes takes the type that the model has `declared`. */
fi_tensor read_npy(const char *path, fi_type declared);
void write_npy(const char *path, const fi_tensor *tensor);

/* ---- report.c: tables and JSON ---- */

void print_launches(const fi_model *model, const fi_report *report, bool timed);
void print_totals(const fi_report *report);
void print_timing(const fi_report *report, const char *device, double build_seconds);
void export_launches(const char *path, const fi_model *model, const fi_report *report, bool timed);
void export_summary(const char *path, const fi_report *report, const char *device,
                    double build_seconds);

/* ---- text.c: names come from the model, and may hold any bytes ---- */

const char *terminal_text(const char *text); /* control characters and stray bytes as \xNN */
const char *json_string(const char *text);   /* in quotes; stray bytes become U+FFFD */
const char *file_stem(const char *text);     /* characters outside A-Za-z0-9._- become _ */

/* ---- system.c: messages, memory, files and time. A failure ends the program. ---- */

PRINTF_LIKE void note(const char *pattern, ...);
PRINTF_LIKE NO_RETURN void fail(const char *pattern, ...);
PRINTF_LIKE NO_RETURN void fail_usage(const char *pattern, ...);

void *allocate(size_t count, size_t size); /* zeroed, and kept until free_allocations */
void free_allocations(void);
PRINTF_LIKE char *format(const char *pattern, ...);

char *read_file(const char *path, size_t *size);
FILE *create_file(const char *path);
void close_file(FILE *file, const char *path); /* reports any write that failed */
void create_folder(const char *path);          /* with its parents */
double seconds_now(void);

#endif
