/* fastinfer: runs ONNX models on NVIDIA GPUs. MIT licence.

   Copy fastinfer.h, fastinfer_kernels.cuh and onnx_mini.h into your project. In one C or C++ file,
   define FASTINFER_IMPLEMENTATION before including fastinfer.h. Link with -lm (and -ldl -lpthread
   before glibc 2.34). The CUDA driver, NVRTC and cuBLASLt are opened at run time, when first
   needed, so building takes no CUDA Toolkit. The last two may come from pip, and
   $FASTINFER_CUDA_PATH names folders to search for them. Paths are UTF-8.

       fi_error error;
       fi_options options = {0};
       options.precision = FI_PRECISION_FP16;
       fi_model *model = fi_load_file("model.onnx", &options, &error);
       fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
       fi_tensor in = {FI_F32, 4, {1, 3, 224, 224}, pixels}, out = {0};
       if (!context || fi_run(context, &in, 1, &out, 1, &error) != FI_OK) puts(error.message);
       fi_context_free(context);
       fi_model_free(model);

   A model holds weights, kernels and plans, and is thread-safe. A context holds a stream, working
   memory and graphs, and belongs to one thread at a time. A plan is the list of launches, which are
   kernels and cuBLASLt calls, for a range of input shapes. A tactic is one way to run a
   convolution, a matrix product or attention, and tuning (autotuning) times them to find the
   fastest. An engine is a file that holds a model with its kernels and tuning.

   Dynamic shapes need no setup: inputs may have any shape that the model allows. The first run
   compiles and tunes what the disk cache does not hold yet, and a new shape near a known one
   takes the same plan. A server calls fi_prepare_range with its smallest and largest shapes, so
   that requests need not wait for the compiler or the tuner. A shape that recurs is replayed as a
   CUDA graph.

   Zero is the default in every struct, and NULL stands for default options. `error` may be NULL.
   The library never prints, exits or aborts. */
#ifndef FASTINFER_H
#define FASTINFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FI_VERSION "0.3.0"
#define FI_MAX_RANK 12

/* ---- Errors ---- */

typedef enum fi_status {
    FI_OK,
    FI_ERROR_ARGUMENT,    /* the call itself is wrong */
    FI_ERROR_FILE,        /* a file cannot be read, or has changed */
    FI_ERROR_MODEL,       /* the model is malformed, or its shapes do not fit together */
    FI_ERROR_UNSUPPORTED, /* the model is valid, but uses something that fastinfer lacks */
    FI_ERROR_INPUT,       /* a tensor does not match the model */
    FI_ERROR_MEMORY,      /* out of memory, on the host or the device */
    FI_ERROR_NO_GPU,      /* the GPU, its driver or a CUDA library is missing */
    FI_ERROR_CUDA,        /* a CUDA call failed */
    FI_ERROR_INTERNAL     /* a fault in fastinfer */
} fi_status;

typedef struct fi_error {
    fi_status status;
    char message[1024]; /* what failed and where; empty on success */
} fi_error;

/* ---- Tensors ---- */

/* The values are ONNX's own codes. */
typedef enum fi_type {
    FI_NO_TYPE = 0,
    FI_F32 = 1,
    FI_U8 = 2,
    FI_I8 = 3,
    FI_U16 = 4,
    FI_I16 = 5,
    FI_I32 = 6,
    FI_I64 = 7,
    FI_BOOL = 9,
    FI_F16 = 10,
    FI_F64 = 11,
    FI_U32 = 12,
    FI_U64 = 13,
    FI_BF16 = 16,
    FI_F8_E4M3FN = 17,
    FI_F8_E4M3FNUZ = 18,
    FI_F8_E5M2 = 19,
    FI_F8_E5M2FNUZ = 20,
    /* These are not packed: each element is the low half of a byte, whose high half is 0. */
    FI_U4 = 21,
    FI_I4 = 22,
    FI_F4_E2M1 = 23
} fi_type;

typedef enum fi_memory { FI_MEMORY_HOST, FI_MEMORY_DEVICE } fi_memory;

/* Dense and row-major, as ONNX defines it. */
typedef struct fi_tensor {
    fi_type type;
    int rank;
    int64_t shape[FI_MAX_RANK];
    void *data;
    fi_memory memory; /* where `data` points */
    size_t capacity;  /* outputs only: the bytes at `data`; see fi_run */
    const void *loan; /* set by the library: `data`, while that is a buffer that it has lent */
} fi_tensor;

/* An input or output as the model declares it. Its strings live as long as the model. Axes with one
   symbol need not be equal, and an input of rank 0 takes any shape. */
typedef struct fi_tensor_info {
    const char *name;
    fi_type type;
    int rank;                         /* -1 if the model does not say */
    int64_t shape[FI_MAX_RANK];       /* -1 for a dynamic axis */
    const char *symbols[FI_MAX_RANK]; /* the name of each dynamic axis, or "" */
} fi_tensor_info;

const char *fi_type_name(fi_type type); /* such as "float32"; "unknown" if it is no fi_type */
size_t fi_type_size(fi_type type);      /* 0 if it is no fi_type */
size_t fi_tensor_bytes(const fi_tensor *tensor);

/* ---- Models ---- */

/* Matrix work means convolutions, matrix products and attention. */
typedef enum fi_precision {
    FI_PRECISION_DEFAULT, /* the model's types, with TF32 in float32 matrix work */
    FI_PRECISION_EXACT,   /* the model's types, with no TF32 */
    FI_PRECISION_FP16,    /* matrix operands, and the tensors between matrix work, in float16 */
    FI_PRECISION_BF16,    /* the same in bfloat16 */
    FI_PRECISION_TF32     /* the default, also where an engine was saved with another precision */
} fi_precision;

/* The plain CPU evaluator, in place of a GPU. It is slow, and keeps the model's own types. */
#define FI_DEVICE_CPU (-1)

/* Both functions or neither. `allocate` aligns as malloc does, and may return NULL. */
typedef struct fi_allocator {
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    void *user;
} fi_allocator;

/* Names of ONNX nodes, tensors or tactics. In each, `*` stands for any run of characters. */
typedef struct fi_names {
    const char *const *items;
    int count;
} fi_names;

/* Forces or bans the tactics whose names begin with `tactic`, such as "gemm" or "attention.mma",
   in each launch that computes a node that matches `node`. A rule that would leave a launch with no
   tactic is ignored there. A tactic's whole name means that one alone. Of rules that disagree, the
   later prevails. */
typedef struct fi_tactic_rule {
    const char *tactic;
    const char *node; /* may hold `*`; NULL means every node */
    bool is_banned;
} fi_tactic_rule;

/* Lets you pass a float NCHW input or output, of up to 4 channels, as uint8 NHWC. The model sees
   (byte * scale - mean) / deviation, and an output gets the inverse, rounded and clamped. The
   conversion fuses with the model's own work. Of bindings that overlap, the later prevails. */
typedef struct fi_pixel_binding {
    const char *name;            /* of inputs and outputs; may hold `*` */
    bool is_bgr;                 /* the first three channels are reversed */
    float scale;                 /* 0 means 1/255 */
    float mean[4], deviation[4]; /* by channel of the model; a deviation of 0 means 1 */
} fi_pixel_binding;

/* Makes an input and an output one *state*, which each context holds from run to run: the output is
   what the input gets in the next. Both names may hold one `*`, which stands for the same text. */
typedef struct fi_state_binding {
    const char *input, *output;
} fi_state_binding;

/* An ONNX node. Its strings live as long as the model. */
typedef struct fi_node_info {
    const char *name;    /* a node with none is called after its operator and position: "Relu_7" */
    const char *op_type; /* such as "Conv" */
    fi_names inputs, outputs; /* tensors */
    int parent; /* the If or loop that holds it, or -1; options that name a node cover its body */
} fi_node_info;

/* An attribute of a node. One of the three pointers is set, unless it is an empty list. */
typedef struct fi_attribute {
    const char *name;
    int count;
    const int64_t *ints;
    const float *floats;
    const char *string;
} fi_attribute;

/* One use of a custom operator. It lasts for the callback. */
typedef struct fi_custom_call {
    const fi_node_info *node;
    const fi_attribute *attributes;
    int attribute_count;
    const fi_tensor *inputs; /* one that is left out has FI_NO_TYPE; an empty one has no data */
    int input_count;
    fi_tensor *outputs;
    int output_count;
    void *stream;           /* for `launch`: a CUstream or cudaStream_t */
    size_t workspace_bytes; /* `shape` may ask for scratch memory, */
    void *workspace;        /* which lies where the tensors do */
    void *user;
} fi_custom_call;

/* An operator of your own, with either an `expression` or a `launch`. Its outputs depend only on
   its inputs and attributes. Callbacks return NULL, or a message that fails the run, and may be
   called from every thread that runs the model. An engine does not hold them. */
typedef struct fi_custom_operator {
    /* The domain NULL or "" is ONNX's own. Your operator replaces a built-in one of that name. */
    const char *domain, *name;
    /* Sets each output's type, rank and shape, which start as those of the first input. Only
       constant inputs of up to 64 elements have data. NULL means that the inputs broadcast, as they
       always do for an expression. */
    const char *(*shape)(fi_custom_call *call);
    /* CUDA for one element, such as "x0 * tanhf(alpha * x1)", which fuses as a Relu would. It has
       the inputs x0, x1 and x2, with 16-bit floats as float, and each one-number attribute by name.
       Tuning runs it on made-up numbers, so it must not loop for ever on any. */
    const char *expression;
    /* Puts the work on the stream. Tensors are on the device, in the model's types, dense, and
       aligned for their elements. A CUDA graph may capture it, so it must not wait or allocate. */
    const char *(*launch)(const fi_custom_call *call);
    /* The same for FI_DEVICE_CPU, or NULL. An expression's inputs come broadcast. */
    const char *(*reference)(const fi_custom_call *call);
    void *user;
} fi_custom_operator;

/* Strings and lists are copied. Callbacks run on the thread that called the library. */
typedef struct fi_options {
    int device;             /* a CUDA device number, or FI_DEVICE_CPU */
    fi_precision precision; /* the types of the model's inputs and outputs never change */
    bool no_tuning;         /* no autotuning: take the tactics that are guessed to be fastest */
    bool portable;          /* leave out the tactics that need one particular architecture */
    /* With FI_PRECISION_FP16, tactics may add short runs of products in float16, which GeForce
       cards do twice as fast. It adds error, and a run that passes 65504 overflows. */
    bool fp16_sums;
    /* A name below that matches nothing in the model, or no tactic, fails the load. */
    const fi_tactic_rule *tactic_rules;
    int tactic_rule_count;
    fi_names unfused_nodes; /* each runs apart from all others, with float32 before and after */
    fi_names fp32_nodes;    /* these read, compute and store float32, with no TF32 */
    fi_names extra_outputs; /* tensors that follow the model's own outputs, in the model's order */
    const fi_pixel_binding *pixel_bindings;
    int pixel_binding_count;
    const fi_state_binding *state_bindings;
    int state_binding_count;
    bool holds_kv_cache;       /* binds past_key_values* to present*, and past* to present* */
    bool ignore_saved_options; /* take none of the above from an engine */
    const fi_custom_operator *custom_operators;
    int custom_operator_count;
    /* Compiled kernels and tuning are kept here. NULL means $FASTINFER_CACHE_DIR, or else
       fastinfer/ in the user's cache folder; "" means no disk cache. It is limited to
       $FASTINFER_CACHE_MIB (256). Where others can write, it is kept in a private subfolder. */
    const char *cache_dir;
    const char *data_dir; /* where external weights are; fi_load_file defaults to the model's */
    /* For fi_load_memory: the file that the model came from. It is not read, but external weights
       are found as if it were. */
    const char *source_path;
    size_t memory_limit; /* bytes of GPU memory, for the model and its contexts; 0 is no limit */
    fi_allocator allocator;
    void (*log)(void *user, const char *line); /* what is compiled, timed and chosen */
    void (*progress)(void *user, const char *stage, int done, int total);
    void *user; /* passed to `log` and `progress` */
    /* Such as "sm_86": run that architecture's plan on this GPU, with only its instructions, shared
       memory and ways to launch. NULL means $FASTINFER_AS_ARCH, and "" this GPU's own. */
    const char *as_architecture;
} fi_options;

typedef struct fi_model fi_model;

/* Both return NULL on failure. A model keeps what it loaded, whatever then happens to its files. If
   they exceed 256 MiB, long weights may be read from them again, and a call that needs one that has
   changed fails with FI_ERROR_FILE. `bytes` are borrowed: they may not change or go away before
   fi_model_free. */
fi_model *fi_load_file(const char *path, const fi_options *options, fi_error *error);
fi_model *fi_load_memory(const void *bytes, size_t size, const fi_options *options,
                         fi_error *error);
/* Whether fastinfer supports every node that this ONNX model's outputs need; if not, the message
   says what the first one lacks. It needs no GPU, and ignores the types of
   inputs and outputs, so a model of one node asks about that node. */
fi_status fi_check_support(const void *bytes, size_t size, const fi_options *options,
                           fi_error *error);
/* Writes, atomically, one file with the model, its weights, and the kernels and tuning that it
   holds so far. Both loaders read it, and take from it each of the options from `precision` to
   `holds_kv_cache` that is left zero. It holds GPU code: trust it as you would a program. */
fi_status fi_save_engine(fi_model *model, const char *path, fi_error *error);
/* Adds the model's tuning to a file that other models may share, or takes what applies from one.
   Saving creates a missing file, and refuses to replace one of another kind. */
fi_status fi_save_tuning(fi_model *model, const char *path, fi_error *error);
fi_status fi_load_tuning(fi_model *model, const char *path, fi_error *error);
/* Free the model's contexts first. NULL is allowed. */
void fi_model_free(fi_model *model);

int fi_input_count(const fi_model *model);
int fi_output_count(const fi_model *model);
/* NULL if `index` is out of range. */
const fi_tensor_info *fi_input_info(const fi_model *model, int index);
const fi_tensor_info *fi_output_info(const fi_model *model, int index);
/* An optional input has an initializer, which is its value unless a run gives another (see fi_run),
   or is of ONNX's optional type, and is then empty. These are not among fi_input_count. */
int fi_optional_input_count(const fi_model *model);
const fi_tensor_info *fi_optional_input_info(const fi_model *model, int index);
/* States are neither inputs nor outputs. Each is described as its input is declared. */
int fi_state_count(const fi_model *model);
const fi_tensor_info *fi_state_info(const fi_model *model, int index);
/* The latest new shape that an input had before its engine was saved. Returns the rank, or
   -1 if there is none. States are numbered after the optional inputs. */
int fi_saved_shape(const fi_model *model, int index, int64_t shape[FI_MAX_RANK]);

/* Every node of the file, in its order, except that each comes after those that it reads. Those of
   a subgraph follow the node that holds it, and those of a function take the place of each call. */
int fi_node_count(const fi_model *model);
const fi_node_info *fi_node(const fi_model *model, int index); /* NULL if out of range */
/* Such as "NVIDIA H100 80GB HBM3" or "CPU reference". */
const char *fi_device_name(const fi_model *model);

/* What the file says about itself. Its strings live as long as the model. */
typedef struct fi_model_info {
    const char *producer, *domain, *graph_name;
    int64_t version;
    int metadata_count;
} fi_model_info;

/* One of ONNX's metadata_props, such as the names of a detector's classes. */
typedef struct fi_metadata_entry {
    const char *key, *value;
    size_t size; /* of `value`, which may hold zeros and need not end with one */
} fi_metadata_entry;

fi_model_info fi_describe(const fi_model *model);
fi_metadata_entry fi_metadata(const fi_model *model, int index); /* zeros if out of range */

/* The external data files that the model has read. The paths live as long as the model. */
fi_names fi_weights_paths(const fi_model *model);
/* The options in force, with those that were taken from an engine. They belong to the model. */
const fi_options *fi_model_options(const fi_model *model);

/* What a model and all of its contexts hold. Other host memory, but for the copy of the
   model's files, comes from `allocator`. */
typedef struct fi_footprint {
    size_t weight_bytes;  /* on the GPU */
    size_t working_bytes; /* on the GPU: everything else that `memory_limit` counts */
    size_t pinned_bytes;  /* on the host */
} fi_footprint;

/* Any thread may ask at any time. */
fi_footprint fi_memory_held(fi_model *model);

/* ---- Running ---- */

typedef struct fi_context_options {
    /* A CUstream or cudaStream_t of the device's primary context; cudaStreamLegacy names the
       default stream. NULL gives the context a non-blocking stream of its own, which waits for no
       other, not even the default stream: finish writing device inputs before a run, or name here
       the stream that writes them. */
    void *stream;
    /* Random nodes draw fresh numbers in each run, even in a replayed CUDA graph. A new context
       with the same seed repeats the sequence. A node's own `seed` overrides this one. */
    uint64_t seed;
} fi_context_options;

typedef struct fi_context fi_context;

fi_context *fi_context_create(fi_model *model, const fi_context_options *options, fi_error *error);
/* Waits for the context's work. NULL is allowed. */
void fi_context_free(fi_context *context);

/* Moves the context to another stream, or for NULL to its own, and does not wait. What it does from
   now on follows what it has queued, unless either stream is being captured. After fi_run or
   fi_wait this makes no CUDA call, so each run may have a stream of its own. */
fi_status fi_set_stream(fi_context *context, void *stream, fi_error *error);

/* Is called once in a run, when every output's `type`, `rank` and `shape` are known, and before any
   is written. It sets the `data` of each, and may change its `memory`. One that is left NULL is
   lent, and one may overlap an input. False fails the run. It must not use the context. */
typedef bool fi_output_allocator(void *user, fi_tensor *outputs, int count);
/* From now on fi_run and fi_enqueue ask it for the outputs' memory, and ignore the `data` that they
   are given. NULL ends that. */
void fi_set_output_allocator(fi_context *context, fi_output_allocator *allocate, void *user);

/* Runs the model and waits for it. Tensors are in the model's order. Optional inputs may follow the
   required ones, here and in every call that takes inputs. One that is past `input_count`, or has
   FI_NO_TYPE, keeps its default.

   An output whose `data` is NULL gets a buffer of the context's, in the memory that it names,
   valid until the next run, even one that fails; such a tensor may be passed again as it is, or as
   an input. Otherwise `data` is yours: `capacity` gives its size or, if 0, `type` and `shape` do.
   Your outputs must not overlap the inputs. On success every output's `type`, `rank` and `shape`
   are set.

   An index out of range, as in a Gather, touches no memory. It fails the run, or after fi_enqueue
   the next wait, with FI_ERROR_INPUT and the node's name. The context stays usable. */
fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error);

/* The same without the wait: the work is on the context's stream when this returns. Keep every
   tensor alive, and read no output, until the stream has passed it or fi_wait has returned.

   This call, and no other on the context, may be captured into your own CUDA graph. Run the same
   shapes, in the same kinds of memory, just before: during a capture, a call that would have to
   plan, allocate or wait is refused, and leaves the capture open. A run whose shapes, branches
   or loops depend on values on the device cannot be captured. Your graph points into the context's
   memory, so launch it only while the context lives, and has had no new shape, fi_prepare or
   fi_trim since. */
fi_status fi_enqueue(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_tensor *outputs, int output_count, fi_error *error);
fi_status fi_wait(fi_context *context, fi_error *error);
/* Sets each output's `type`, `rank` and `shape` as a run of these inputs would, and launches
   nothing, so that the caller can allocate for them. Where they depend on what a launch computes,
   and on FI_DEVICE_CPU, every `type` becomes FI_NO_TYPE. */
fi_status fi_output_shapes(fi_context *context, const fi_tensor *inputs, int input_count,
                           fi_tensor *outputs, int output_count, fi_error *error);

/* Makes a plan for exactly these shapes, with tactics tuned for them, and grows the context's
   memory to fit. It does so by runs whose results are dropped, in which zeros stand for `data` that
   is NULL. From then on no run of the model tunes.

   All shapes that the model has been prepared for span its *range*, and this call covers that too:
   afterwards no run within it plans, compiles or allocates. In the range, each axis lies between
   its least and its most, axes of one name vary together, and no input has more elements than when
   it was largest. Sizes that depend on data are covered near those which the given data lead to.
   States are left as they are, and so still take memory as they grow. */
fi_status fi_prepare(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_error *error);
/* Covers the range between two sets of shapes. It tunes once and makes no plan for either alone, so
   it takes about half the time of fi_prepare for each. A range of over 2,048 plans is covered only
   in part: this call then gives FI_ERROR_UNSUPPORTED, and fi_prepare says so in the log. */
fi_status fi_prepare_range(fi_context *context, const fi_tensor *smallest, const fi_tensor *largest,
                           int input_count, fi_error *error);
/* Waits, and gives back the context's CUDA graphs and working memory, except its states and the
   outputs that the latest run lent. Later runs take what they need again. */
fi_status fi_trim(fi_context *context, fi_error *error);

/* ---- State ----

   A context's states change with each fi_run that succeeds, and each fi_enqueue. A run writes only
   the new rows of a KV cache, and an output with no elements leaves its state as it was. A state
   starts with no value, which a run takes as zeros: its batch axis is as long as the inputs', and
   any other dynamic axis has a length of 0. A model that holds state cannot be captured.

   Preparing, inspecting and timing leave the states alone. They take zeros of each one's present
   shape in its place, or else a tensor of yours: those follow the optional inputs, in order. */

/* Takes every state's value away, and keeps its memory. */
fi_status fi_reset_state(fi_context *context, fi_error *error);
/* Cuts the states that grow back to `length`. It fails if one is recurrent, and so cannot go back.
 */
fi_status fi_truncate_state(fi_context *context, int64_t length, fi_error *error);
/* Row `i` of each state's batch becomes what row rows[i] was, as beam search needs. `count` is the
   new batch size, and `rows` are on the host. */
fi_status fi_reorder_state(fi_context *context, const int32_t *rows, int count, fi_error *error);
/* Sets the tensor's `type`, `rank` and `shape`; FI_NO_TYPE means no value. Unless `data` is NULL,
   it copies the state there as fi_run does an output, and waits. */
fi_status fi_get_state(fi_context *context, int index, fi_tensor *tensor, fi_error *error);
/* Copies it, and waits. Zeros stand for `data` that is NULL. */
fi_status fi_set_state(fi_context *context, int index, const fi_tensor *value, fi_error *error);

/* ---- Device memory and streams, for a program that has no CUDA of its own ---- */

/* A GPU's primary context. Any thread may use it. */
typedef struct fi_gpu fi_gpu;

int fi_gpu_count(fi_error *error); /* 0, with the reason, if there is none */
fi_gpu *fi_gpu_open(int device, fi_error *error);
/* Free its memory and its streams first. NULL is allowed. */
void fi_gpu_close(fi_gpu *gpu);
/* Aligned to 256 bytes. What has been freed is used again, so a loop is quick, and meets
   the same addresses. It does not count against a model's `memory_limit`. */
void *fi_gpu_allocate(fi_gpu *gpu, size_t bytes, fi_error *error);
/* No queued work may still use it. NULL is allowed. */
void fi_gpu_free(fi_gpu *gpu, void *data);
/* Gives what has been freed back to the driver. */
void fi_gpu_trim(fi_gpu *gpu);
/* Copies each tensor of `from` to the `data` and `memory` of its like in `to`, after the work on
   `stream`, and waits. NULL is the default stream. */
fi_status fi_gpu_copy(fi_gpu *gpu, const fi_tensor *to, const fi_tensor *from, int count,
                      void *stream, fi_error *error);
/* Its work follows that of the default stream, and of no other. */
void *fi_gpu_create_stream(fi_gpu *gpu, fi_error *error);
void fi_gpu_free_stream(fi_gpu *gpu, void *stream);

/* ---- Looking inside ---- */

/* A tensor that a launch reads or writes, as it is stored. */
typedef struct fi_operand_info {
    fi_type type;
    int rank;
    int64_t shape[FI_MAX_RANK];
    bool is_written;
    bool is_weight;
} fi_operand_info;

typedef struct fi_candidate_info {
    const char *tactic;
    double ms; /* as the tuner timed it, or 0 if it did not */
} fi_candidate_info;

typedef struct fi_launch_info {
    const char *name;     /* its ONNX operators, such as "Conv+Add+Relu" */
    const char *tactic;   /* how it runs, such as "mma.128x64" */
    const char *symbol;   /* the kernel's name in Nsight; "" if it is not ours */
    const char *source;   /* its CUDA text, which includes files of src/kernels/; or "" */
    const char *boundary; /* why its results are stored, and not fused into what reads them */
    /* The ONNX nodes that it computes, with those folded into its weights, as rising indices for
       fi_node. Where many launches share a long run of nodes, the first lists them all and the
       others only the nearest. */
    const int *nodes;
    int node_count;
    const fi_operand_info *operands;
    int operand_count;
    const fi_candidate_info *candidates; /* every tactic that could run it, by guessed time */
    int candidate_count;
    /* How often a run makes it, in a loop that the host drives; fi_inspect says 1. The figures
       below are for all of those together. */
    int calls;
    bool is_copy; /* it only changes the layout or the type of a tensor */
    double flops; /* that its work needs: a multiply-add is two, and padding counts for nothing */
    double bytes; /* of its operands, each counted once */
    /* The least times that this GPU's arithmetic and its memory allow; 0 on FI_DEVICE_CPU. The
       larger, divided by `median_ms`, is the fraction of its limit that the launch reaches. */
    double compute_limit_ms, memory_limit_ms;
    double median_ms;          /* fi_profile only */
    double share;              /* fi_profile only: of the sum over all launches, from 0 to 1 */
    const char *why_in_floats; /* why a quantized convolution or matmul ran in floats, or "" */
} fi_launch_info;

/* What became of an ONNX node. */
typedef enum fi_fate {
    FI_FATE_LAUNCHED, /* it is among the nodes of a launch */
    FI_FATE_FOLDED,   /* it was computed once, while planning */
    FI_FATE_VIEW,     /* it only changes how a tensor is addressed */
    FI_FATE_DEAD      /* no output needed it, with these inputs */
} fi_fate;

/* fastinfer's own form of the graph, as text, after one optimisation pass. */
typedef struct fi_stage_info {
    const char *pass;
    const char *graph;
} fi_stage_info;

/* The host waits for the GPU within a run, since a shape or a branch depends on computed values. */
typedef struct fi_wait_info {
    int node;         /* for fi_node: the one that needs them; -1 if only an output's shape does */
    fi_names tensors; /* that are read back */
    int calls;        /* how often in a run; fi_inspect counts a loop that the host drives once */
} fi_wait_info;

/* What a report points to belongs to the context, until its next report. */
typedef struct fi_report {
    const fi_launch_info *launches; /* in the order in which they run */
    int launch_count;
    const fi_fate *fates;        /* one for each of fi_node_count */
    const fi_stage_info *stages; /* fi_inspect only */
    int stage_count;
    size_t activation_bytes; /* working memory, less inputs, outputs and cuBLASLt's workspace */
    /* The GPU's limits, per second: matrix work in the model's precision, and device memory. */
    double peak_flops, peak_bytes;
    const double *run_ms; /* each whole run, in order, with inputs and outputs on the device */
    int run_count;
    double median_ms; /* of those */
    /* The host's steady clock before and after those runs, and how many were made in that time:
       some only keep the GPU busy, and are not timed. */
    double started_ms, ended_ms;
    int queued_runs;
    double serial_ms; /* fi_profile only: a whole run in which no two launches overlap */
    /* Copying the inputs to the device and the outputs back, once. */
    double upload_ms, download_ms;
    double enqueue_ms; /* the host's time to enqueue a run, as a median */
    const fi_wait_info
        *waits; /* one for each node that waits, in the order in which they first do */
    int wait_count;
    /* The nodes that tie a plan to one value of a size that the model lets vary, so that each new
       value is planned anew. They are rising indices for fi_node. NULL from fi_benchmark. */
    const int *pinned_nodes;
    int pinned_node_count;
} fi_report;

/* Timing goes on until both `seconds` and `runs` are reached. */
typedef struct fi_timing {
    double seconds;
    int runs;
    double warm_up_seconds; /* before any run counts */
    bool no_graph;          /* launch one by one, and not as a CUDA graph */
    /* fi_profile calls this once for each launch, in order, when all have been timed. */
    void (*on_launch)(void *user, const fi_launch_info *launch);
    void *user;
} fi_timing;

/* Reports the untuned plan for a GPU such as "sm_90", and needs no GPU: the model may be on
   FI_DEVICE_CPU. Inputs must be on the host; `data` may be NULL where no shape depends on it. */
fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error);

/* Times whole runs between CUDA events. */
fi_status fi_benchmark(fi_context *context, const fi_tensor *inputs, int input_count,
                       const fi_timing *timing, fi_report *report, fi_error *error);

/* As fi_benchmark, and also times each launch, in order and with no overlap. On FI_DEVICE_CPU the
   report has one entry for each ONNX node that computes something. */
fi_status fi_profile(fi_context *context, const fi_tensor *inputs, int input_count,
                     const fi_timing *timing, fi_report *report, fi_error *error);

#ifdef __cplusplus
}
#endif
#endif
