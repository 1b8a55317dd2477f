/* What an ONNX operator is to the importer: a row in its family's table, and a lowering. */
#ifndef FI__OPERATOR_H
#define FI__OPERATOR_H

#include "import/operators/expressions.h"
#include "onnx_mini.h"

typedef struct fi__trim {
    fi__value length; /* one int64: how much of `axis` is real; NULL for all */
    int axis;
} fi__trim;

/* One ONNX node, as its lowering sees it. */
typedef struct fi__onnx_call {
    fi__job *job;
    struct fi__importer *importer;
    const onnx_node *node;
    int position; /* tells apart the nodes of a segment, and the iterations of each */
    int opset;    /* of the node's domain */
    int variant;
    fi__value *in;  /* NULL for each optional input that is left out */
    fi__value *out; /* a lowering returns the first, and sets the rest here */
    /* By output. Where the data decide a size, give the longest result and set this. */
    fi__trim *trims;
    int input_count, output_count;
} fi__onnx_call;

#define FI__NEWEST_OPSET 28
#define FI__VARIADIC INT32_MAX
#define FI__KNOWN(input) (1u << (input))

typedef struct fi__operator {
    const char *name;
    fi__value (*lower)(fi__graph *g, const fi__onnx_call *call);
    int variant; /* tells apart the operators that share a lowering */
    int since;   /* the first opset of its domain that it covers, until a newer row takes over */
    int min_inputs, max_inputs, max_outputs;
    /* The inputs whose values decide shapes. The lowering gets each as a short constant expression,
       which may hold FORMULA nodes, and reads it with the fi__known_ functions. */
    unsigned known;
    /* Every attribute that we implement, with spaces between. Loading checks nodes against it.
         name:int   name:float   name:string   name:tensor
         name:ints  name:floats  name:strings
         name:size  name:sizes   at least 1, and at most FI__MAX_ELEMENTS
         name:margins            the same, but from 0
         name:offsets            the same, but of either sign
         name:window             sizes, one for each spatial axis, of which we take FI__MAX_SPATIAL
         name:type               an fi_type
         name:graph  name:type_proto
         name=a|b                one of these strings or integers
       A leading ! marks a required one. A list of one number will do for a number. */
    const char *attributes;
} fi__operator;

/* ---- The families: each is a table of rows, all of one domain. ---- */

/* TensorRT finds a plugin by its name alone, so exporters put one in any domain. */
#define FI__ANY_DOMAIN NULL
/* ONNX Runtime's "contrib" operators. They stay at version 1 while they gain inputs. */
#define FI__CONTRIB "com.microsoft"

/* To add one, end its file with FI__DEFINE_FAMILY and give it a line here. "" is ONNX's domain. */
#define FI__FAMILIES(X)                                                                            \
    X(fi__activation_operators, "")                                                                \
    X(fi__arithmetic_operators, "")                                                                \
    X(fi__contrib_causal_conv_operators, FI__CONTRIB)                                              \
    X(fi__contrib_linear_attention_operators, FI__CONTRIB)                                         \
    X(fi__contrib_quantized_operators, FI__CONTRIB)                                                \
    X(fi__contrib_rotary_operators, FI__CONTRIB)                                                   \
    X(fi__control_operators, "")                                                                   \
    X(fi__detection_operators, FI__ANY_DOMAIN)                                                     \
    X(fi__fused_activation_operators, FI__CONTRIB)                                                 \
    X(fi__fused_norm_operators, FI__CONTRIB)                                                       \
    X(fi__fused_product_operators, FI__CONTRIB)                                                    \
    X(fi__generator_operators, "")                                                                 \
    X(fi__group_query_operators, FI__CONTRIB)                                                      \
    X(fi__linear_attention_operators, "")                                                          \
    X(fi__loss_operators, "")                                                                      \
    X(fi__multi_head_operators, FI__CONTRIB)                                                       \
    X(fi__ngram_operators, "")                                                                     \
    X(fi__normalization_operators, "")                                                             \
    X(fi__ordering_operators, "")                                                                  \
    X(fi__packed_weight_operators, FI__CONTRIB)                                                    \
    X(fi__pooling_operators, "")                                                                   \
    X(fi__position_bias_operators, FI__CONTRIB)                                                    \
    X(fi__product_operators, "")                                                                   \
    X(fi__quantization_operators, "")                                                              \
    X(fi__random_operators, "")                                                                    \
    X(fi__recurrent_operators, "")                                                                 \
    X(fi__reduction_operators, "")                                                                 \
    X(fi__region_operators, "")                                                                    \
    X(fi__resize_operators, "")                                                                    \
    X(fi__rotary_operators, "")                                                                    \
    X(fi__sampling_operators, "")                                                                  \
    X(fi__selection_operators, "")                                                                 \
    X(fi__sequence_operators, "")                                                                  \
    X(fi__shape_operators, "")                                                                     \
    X(fi__signal_operators, "")                                                                    \
    X(fi__tensorrt_fp8_operators, FI__ANY_DOMAIN)                                                  \
    X(fi__transformer_operators, "")                                                               \
    X(fi__window_operators, "")

typedef const fi__operator *fi__rows_function(int *count);
#define FI__DECLARE_FAMILY(name, domain) FI__LIB fi__rows_function name;
FI__FAMILIES(FI__DECLARE_FAMILY)
#define FI__DEFINE_FAMILY(name, rows)                                                              \
    const fi__operator *name(int *count) {                                                         \
        *count = FI__COUNT(rows);                                                                  \
        return rows;                                                                               \
    }

typedef struct fi__family {
    fi__rows_function *rows;
    const char *domain;
} fi__family;

/* Each of those by number, and then NULL. */
FI__LIB const fi__family *fi__operator_family(int number);
/* What the first row of that name in `family` makes of this call. */
FI__LIB fi__value fi__lower_as(fi__graph *g, fi__onnx_call call, fi__rows_function *family,
                               const char *name);
/* The same with `a`, and `b` unless it is NULL, as the only inputs. */
FI__LIB fi__value fi__lower_on(fi__graph *g, fi__onnx_call call, fi__rows_function *family,
                               const char *name, fi__value a, fi__value b);

/* ---- bindings.c ---- */

/* The random state (see import.h) with its count raised, which the segment also writes back. */
FI__LIB fi__value fi__advanced_random_state(struct fi__importer *im);

/* ---- operator.c: reading a node's tensors, attributes and known inputs ---- */

/* Takes any of ONNX's codes. FI_NO_TYPE if we lack that type. */
FI__LIB fi_type fi__type_from_onnx(int64_t element_type);
/* Why a tensor cannot be used, such as "a tensor of type string". NULL if it can, or is NULL. */
FI__LIB const char *fi__tensor_obstacle(fi__job *job, const onnx_tensor *tensor);
/* Borrows the data of an initializer or an attribute. */
FI__LIB fi__value fi__tensor_constant(fi__graph *g, const onnx_tensor *tensor);

/* Fails with FI_ERROR_MODEL. */
#define FI__REQUIRE(call, condition, ...)                                                          \
    ((condition) ? (void)0 : fi__fail((call)->job, FI_ERROR_MODEL, __VA_ARGS__))

/* The same unless the list `name` has the expected length. */
FI__LIB void fi__require_entries(const fi__onnx_call *call, const char *name, int count,
                                 int expected);
/* The same unless the input `x` is of floats and `fits`. `wanted` is such as "rows of floats". */
FI__LIB void fi__require_floats(const fi__onnx_call *call, fi__value x, bool fits,
                                const char *wanted);
/* The same unless `x`, which is or comes from an input, has these sizes. */
FI__LIB void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                               const fi__size *dims);
/* An input that must have one axis, of `length`. NULL if it is left out. */
FI__LIB fi__value fi__vector_input(const fi__onnx_call *call, int input, fi__size length);
/* An input that must be int32 or int64, as int64. */
FI__LIB fi__value fi__integer_input(fi__graph *g, const fi__onnx_call *call, int input);
/* The length of the rows of `x`, which must be of floats. */
FI__LIB fi__size fi__last_dim(const fi__onnx_call *call, fi__value x);
/* Such as "1x3x8", for a message. */
static inline const char *fi__dims_text(const fi__onnx_call *call, fi__value x) {
    return fi__shape_text(call->job, &x->shape);
}

static inline bool fi__gives_output(const fi__onnx_call *call, int output) {
    return output < call->output_count && *call->node->outputs[output];
}

typedef struct fi__integers {
    const int64_t *items; /* NULL if the node gives no list at all */
    int count;
} fi__integers;

/* Tools leave notes of their own on nodes, under names that start with two underscores. */
FI__LIB bool fi__is_annotation(const onnx_attribute *attribute);
FI__LIB int64_t fi__int_attribute(const fi__onnx_call *call, const char *name, int64_t fallback);
/* 0 also stands for the fallback. */
FI__LIB fi_type fi__type_attribute(const fi__onnx_call *call, const char *name, fi_type fallback);
FI__LIB double fi__float_attribute(const fi__onnx_call *call, const char *name, double fallback);
FI__LIB const char *fi__string_attribute(const fi__onnx_call *call, const char *name,
                                         const char *fallback);
FI__LIB bool fi__attribute_is(const fi__onnx_call *call, const char *name, const char *string);
FI__LIB fi__integers fi__ints_attribute(const fi__onnx_call *call, const char *name);
/* A float or a list of them, cast to `type`, or NULL. */
FI__LIB fi__value fi__floats_attribute(fi__graph *g, const fi__onnx_call *call, const char *name,
                                       fi_type type);

/* Later opsets turned many attributes into inputs. These three take whichever the node has. */
FI__LIB fi__sizes fi__known_sizes(const fi__onnx_call *call, int input, const char *name);
/* It pins them, so it is for axes and the like. */
FI__LIB fi__integers fi__known_integers(const fi__onnx_call *call, int input, const char *name);
/* NULL if it has neither. The floats of an attribute are cast to `type`. */
FI__LIB fi__value fi__input_or_attribute(fi__graph *g, const fi__onnx_call *call, int input,
                                         const char *name, fi_type type);
/* The bits of the fi__number of each element of a known input. */
FI__LIB const fi__size *fi__known_elements(const fi__onnx_call *call, int input);
/* The same of its only element, cast to `type`. */
FI__LIB fi__size fi__known_bits(const fi__onnx_call *call, int input, fi_type type);
/* That element as int64. */
FI__LIB fi__size fi__known_size(const fi__onnx_call *call, int input);
/* That element, cast to `type` and pinned. */
FI__LIB fi__number fi__known_number(const fi__onnx_call *call, int input, fi_type type);

/* All four check the range, and count negative axes from the end. */
FI__LIB int fi__resolve_axis(const fi__onnx_call *call, int64_t axis, int rank);
FI__LIB int fi__axis_attribute(const fi__onnx_call *call, int64_t fallback, int rank);
/* Distinct axes, in the order given. With no list at all, every axis. */
FI__LIB fi__ints fi__resolve_axes(const fi__onnx_call *call, fi__integers axes, int rank);
/* A bit for each of `axes`, which may repeat. */
FI__LIB unsigned fi__axis_mask(const fi__onnx_call *call, fi__integers axes, int rank);

/* Of two sizes. Fails past FI__MAX_ELEMENTS. */
FI__LIB fi__size fi__checked_product(const fi__onnx_call *call, fi__size a, fi__size b);

#endif
