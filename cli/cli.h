/* The command-line program, which uses only the public API. From the top of the repository, give
   src/library.c and every .c file here to one `cc -I. ... -lm` or `nvcc -I. ...` command. */
#ifndef CLI_H
#define CLI_H

#include "fastinfer.h"
#include "os.h"

#include <stdio.h>

#ifdef _WIN32 /* where the compiler would check for a printf older than C99 */
#define NO_RETURN __declspec(noreturn)
#define PRINTF_LIKE
#else
#define NO_RETURN __attribute__((noreturn))
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))
#endif
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define NEW(type, count) ((type *)allocate((size_t)(count), sizeof(type)))

/* ---- flags.c: the command line ---- */

typedef enum cli_command {
    RUN = 1,
    BENCH = 2,
    PROFILE = 4,
    INSPECT = 8,
    VERIFY = 16,
    DIFF = 32
} cli_command;

/* A flag that was not given has its default. With none it is NULL, false, empty or UNSET. */
enum { UNSET = -1 };

typedef struct cli_flags {
    cli_command command;
    const char *model, *engine; /* `model` is the file to load, however it was named */
    const char *profiles[2];

    const char *input_dir;
    fi_names input_files, shapes, usual_shapes, smallest_shapes, largest_shapes;
    uint64_t seed;

    fi_names states;
    int steps;
    bool kv_cache;

    int device;
    bool fp16, fp16_sums, bf16, no_tf32, no_tuning, portable, skip_inference, reset_options;
    int optimization_level;
    const char *architecture, *as_architecture, *saved_engine, *tuning_file;

    fi_names unfused_nodes, fp32_nodes, extra_outputs, tactics, banned_tactics;

    double seconds, warm_up_ms;
    int iterations, runs_in_an_average, streams;
    fi_names percentiles;
    bool no_graph, with_transfers;

    int top;
    bool dump_output, dump_profile, verbose;
    fi_names detailed_nodes, source_nodes, passes;
    const char *output_dir, *output_file, *summary_file, *layer_file, *profile_file, *times_file;
    const char *page_file, *trace_file, *state_dir;

    const char *against;
    double tolerance, threshold;

    bool help, version;
} cli_flags;

enum { GPU_OR_ELSE_CPU = FI_DEVICE_CPU - 1 };

cli_flags parse_flags(int argc, char **argv);
/* Fails if an export names one of the model's weights files, which only loading reveals. */
void protect_weights(cli_flags flags, fi_names paths);

/* ---- values.c: what follows a flag's `=`. `flag` is for messages. ---- */

typedef struct pair {
    const char *name; /* NULL if there is no colon */
    const char *value;
} pair;

double parse_amount(const char *flag, const char *text); /* finite, and 0 or more */
uint64_t parse_whole(const char *flag, const char *text, uint64_t most);
void append_list(const char *flag, const char *text, fi_names *list); /* a,b,'c,d' */
const char *unquoted(const char *text);
pair split_pair(const char *text);      /* name:value, name:0:value or 'name':va:lue */
pair split_file_pair(const char *text); /* the same, but name:C:\file keeps its drive on Windows */

/* ---- The commands ---- */

enum { EXIT_USAGE = 2 };

NO_RETURN void quit(int status); /* frees everything first */

/* Each returns the exit status. */
int run(const cli_flags *flags);
int measure(const cli_flags *flags); /* bench and profile */
int inspect(const cli_flags *flags);
int verify(const cli_flags *flags);
int diff(const cli_flags *flags);

/* ---- session.c: a loaded model. A failure ends the program. ---- */

typedef struct session {
    fi_model *model;
    fi_context *context;
    fi_tensor *outputs; /* of the latest run */
    bool owns_model;
    struct session *older;
} session;

extern fi_error last_error;
void check(fi_status status); /* of a call that was given &last_error */

fi_options options_of(const cli_flags *flags);
const char *precision_name(const fi_model *model);
/* A device of GPU_OR_ELSE_CPU is replaced by the one that was taken. */
session *open_session(const cli_flags *flags, fi_options *options);
/* One more context for the model of `first`, which must be closed after it. */
session *share_session(const cli_flags *flags, const session *first);
void close_session(session *s);
void close_sessions(void);
/* A step goes on from the states that the last has left, except those that `inputs` give. */
fi_status try_step(session *s, const fi_tensor *inputs);
void compute(session *s, const fi_tensor *inputs); /* a step that starts afresh */
/* The first run, which compiles and tunes. Returns the inputs that the flags ask for. */
const fi_tensor *first_run(session *s, const cli_flags *flags);
void save_build(const session *s, const cli_flags *flags); /* the engine and the tuning */

/* ---- states.c: what a model carries from one run to the next ---- */

void bind_states(fi_options *options, const cli_flags *flags);
void reset_states(const session *s);
void set_states(const session *s, const fi_tensor *inputs); /* those that are given */
void write_states(const session *s, const char *folder);

/* ---- inputs.c and made_up.c: a model's inputs ---- */

typedef struct input_set {
    fi_tensor *tensors;
    bool *is_made_up;
} input_set;

/* Inputs are numbered as for fi_benchmark: the required ones, the optional ones, and the states. A
   list of tensors has a place for each, and one that is not given has FI_NO_TYPE. */
int all_input_count(const fi_model *model);
int first_state(const fi_model *model);
const char *input_kind(const fi_model *model, int index); /* "input", "optional" or "state" */
const fi_tensor_info *input_info(const fi_model *model, int index);
int fed_count(const fi_model *model, const fi_tensor *inputs); /* up to the last that is given */

/* `inputs` with the shapes that a flag lists. Those that change have no data. */
fi_tensor *reshaped_inputs(const fi_model *model, const fi_tensor *inputs, const char *flag,
                           fi_names shapes);

input_set gather_inputs(const fi_model *model, const cli_flags *flags);
/* For a later step: the folder's files, and otherwise the same inputs. The folder may be NULL. */
const fi_tensor *next_inputs(const fi_model *model, const fi_tensor *inputs, const char *folder);
void make_up_values(const fi_model *model, input_set *inputs);
/* Zero is an index into any table. Returns false if there is no made-up integer to change. */
bool zero_made_up_indices(const fi_model *model, input_set *inputs);

/* ---- tensors.c: elements, and folders of tensors ---- */

typedef const fi_tensor_info *info_getter(const fi_model *model, int index);

bool is_float(fi_type type);
size_t element_count(const fi_tensor *tensor);
double element_at(const fi_tensor *tensor, size_t index);
void print_element(FILE *to, const fi_tensor *tensor, size_t index);
const char *shape_text(int rank, const int64_t *shape); /* such as "1x3x96x96" or "scalar" */
const char *tensor_text(const fi_tensor *tensor);       /* such as "float32 1x3x96x96" */
size_t checked_bytes(const fi_tensor *tensor, const char *subject); /* fails on overflow */
const char *npy_path(const char *folder, const char *name);
/* Fails if two tensors would share a file. A path may be NULL. */
void check_paths_differ(const fi_model *model, info_getter *info, int count, const char **paths);
const char **npy_paths(const fi_model *model, info_getter *info, int count, const char *folder);

/* ---- outputs.c ---- */

bool wants_outputs(const cli_flags *flags);
void deliver_outputs(const session *s, const cli_flags *flags);

/* ---- npy.c: NumPy's file format ---- */

/* A file of opaque single bytes takes the type that the model has `declared`. */
fi_tensor read_npy(const char *path, fi_type declared);
void write_npy(const char *path, const fi_tensor *tensor);

/* ---- text.c: names come from the model, and may hold any bytes ---- */

const char *terminal_text(const char *text);      /* control characters and stray bytes as \xNN */
const char *json_string(const char *text);        /* in quotes; stray bytes become U+FFFD */
const char *json_number(double number);           /* fails unless it is finite */
const char *file_stem(const char *text);          /* characters outside A-Za-z0-9._- become _ */
const char *shell_word(const char *text);         /* quoted if it needs to be */
int text_width(const char *text);                 /* the columns that a terminal gives it */
size_t bytes_within(const char *text, int width); /* of its longest start that fits */
const char *counted(int count, const char *one, const char *many); /* such as "2 launches" */
const char *joined(fi_names names, const char *separator);
bool matches(const char *pattern, const char *text); /* `*` is any run of characters */
bool any_matches(fi_names patterns, const char *text);

/* ---- lookup.c: a list of names, sorted for searching ---- */

typedef struct lookup_entry {
    const char *name;
    int position; /* in the list */
} lookup_entry;

typedef struct lookup {
    lookup_entry *entries; /* by name, and then by position */
    int count;
} lookup;

lookup new_lookup(const char *const *names, int count); /* leaves out those that are NULL */
int position_of(lookup sorted, const char *name);       /* of the first that is equal, or -1 */

/* ---- terminal.c: layout on standard output. Everything passes through terminal_text. ---- */

/* A text that is too wide loses its end to `..`. A name loses its start to `*`, and so is still a
   pattern that flags accept. */
typedef enum column_kind { NUMBER_COLUMN, TEXT_COLUMN, NAME_COLUMN } column_kind;

typedef struct column {
    const char *title;
    column_kind kind;
} column;

typedef struct table {
    const column *columns;
    int column_count, cell_count;
    const char **cells;
} table;

int rows_to_show(int count, int top); /* as --top asks */
table new_table(const column *columns, int column_count);
void add_row(table *t, ...); /* a string for each column */
void print_table(const table *t);
void print_wrapped(const char *lead, int indent, const char *text);
void print_field(const char *label, const char *text);
void print_lines(const char *text);

/* ---- system.c: messages, memory and files. A failure ends the program. ---- */

PRINTF_LIKE void note(const char *pattern, ...);
PRINTF_LIKE NO_RETURN void fail(const char *pattern, ...);
PRINTF_LIKE NO_RETURN void fail_usage(const char *pattern, ...);
void show_status(const char *text); /* on a terminal only, until the next; "" erases it */
int terminal_width(void);

void *allocate(size_t count, size_t size); /* zeroed, and kept until free_allocations */
/* For an array that began as NULL and has grown only through this. */
void *with_room_for_one_more(void *items, int count, size_t size);
void free_allocations(void);
PRINTF_LIKE char *format(const char *pattern, ...);

const char *comparable_path(const char *path);   /* in one case, if the system ignores that */
bool is_same_file(const char *a, const char *b); /* it need not exist yet */
char *read_file(const char *path, size_t *size); /* followed by a zero */
fi_names files_in(const char *folder);           /* their paths, sorted; none that is hidden */
void check_writable(const char *path);           /* creates nothing */
FILE *create_file(const char *path);
void close_file(FILE *file, const char *path); /* reports any write that failed */
void create_folder(const char *path);          /* with its parents */

#endif
