/* The scalar operations that a map applies to each element. */
#ifndef FI__OPERATIONS_H
#define FI__OPERATIONS_H

#include "base/types.h"

/* Kinds of element. */
enum {
    FI__FLOATS = 1,
    FI__INTEGERS = 2,
    FI__BOOLS = 4,
    FI__CODES = 8,
    FI__NUMBERS = FI__FLOATS | FI__INTEGERS,
    FI__BITS = FI__INTEGERS | FI__BOOLS,
    FI__NOT_CODES = FI__NUMBERS | FI__BOOLS,
    FI__ANY_TYPE = FI__NOT_CODES | FI__CODES
};

enum {
    FI__COMPARES = 1 << 0,          /* and so gives bool */
    FI__RETYPES = 1 << 1,           /* its result's type is its node's, and not its operand's */
    FI__IS_FREE = 1 << 2,           /* it counts as no FLOP */
    FI__ONLY_ROUNDS = 1 << 3,       /* a kernel that does no more is reported as a copy */
    FI__IS_TRANSCENDENTAL = 1 << 4, /* a routine of many instructions and registers */
    /* The precision pass reads the rest. */
    FI__MAGNIFIES = 1 << 5,      /* the rounding of its operand */
    FI__SHRINKS = 1 << 6,        /* an operand beyond float16's range comes back into it */
    FI__IS_BOUNDED = 1 << 7,     /* or nearly, as a logarithm is: its result is no spectrum */
    FI__NEEDS_RANGE = 1 << 8,    /* it tells apart operands far too small for float16 */
    FI__IS_EXPONENTIAL = 1 << 9, /* the range of its result asks none of its operand */
    FI__KEEPS_WHOLE = 1 << 10,   /* whole operands give a whole result */
    FI__IS_WAVE = 1 << 11,       /* a sine or a cosine */
    FI__CLAMPS = 1 << 12         /* its result is one of its operands */
};

/* X(name, takes, real, CUDA, traits)
     takes  The kinds of its operands, which share one type but for WHERE's first.
     real   Its result for the doubles `a` and `b`, or NAN if it does no arithmetic on floats.
            Integers are in reference/scalar.c.
     CUDA   Its usual spelling, as a pattern for codegen/source.c.
   DIV and REM truncate as in C, but integers give 0 for a divisor of 0. ROUND takes ties to even.
   MIN and MAX pass NaN on. NOT, AND, OR and XOR are bitwise, and logical on bool. Integers wrap.
   Shifts are as ONNX's BitShift. RANDOM gives 64 random bits for a uint64 key and counter. CUSTOM
   is the expression of `custom`, with up to three operands of any types.

   QUANTIZE is the level nearest to x / scale, plus a zero point; see fi__nearest_level. DEQUANTIZE
   is (x - zero point) * scale. The zero point, or both, may be left out. That of integers is whole.
 */
/* clang-format off */
#define FI__OPS(X) \
    X(CAST,        FI__ANY_TYPE,  NAN,             "@($)", \
      FI__RETYPES | FI__IS_FREE | FI__ONLY_ROUNDS | FI__KEEPS_WHOLE) \
    X(BITCAST,     FI__ANY_TYPE,  NAN,             "same_bits<@>(narrow<F>($))", \
      FI__RETYPES | FI__IS_FREE) \
    X(QUANTIZE,    FI__FLOATS,    NAN,             "quantize<G>(A)", FI__RETYPES) \
    X(DEQUANTIZE,  FI__ANY_TYPE,  NAN,             "dequantize<G>(A)", FI__RETYPES) \
    X(NEG,         FI__NUMBERS,   -a,              "-$",           FI__IS_FREE) \
    X(ABS,         FI__NUMBERS,   fabs(a),         "fabs#($)",     FI__IS_FREE) \
    X(FLOOR,       FI__FLOATS,    floor(a),        "floor#($)",    FI__MAGNIFIES) \
    X(CEIL,        FI__FLOATS,    ceil(a),         "ceil#($)",     FI__MAGNIFIES) \
    X(ROUND,       FI__FLOATS,    nearbyint(a),    "rint#($)",     0) \
    X(SQRT,        FI__FLOATS,    sqrt(a),         "sqrt#($)",     FI__SHRINKS) \
    X(EXP,         FI__FLOATS,    exp(a),          "exp#($)", \
      FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_EXPONENTIAL) \
    X(EXPM1,       FI__FLOATS,    expm1(a),        "expm1#($)",    FI__IS_TRANSCENDENTAL) \
    X(LOG,         FI__FLOATS,    log(a),          "log#($)", \
      FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__NEEDS_RANGE) \
    X(LOG1P,       FI__FLOATS,    log1p(a),        "log1p#($)", \
      FI__IS_TRANSCENDENTAL | FI__IS_BOUNDED) \
    X(SIN,         FI__FLOATS,    sin(a),          "sin#($)", \
      FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_BOUNDED | FI__IS_WAVE) \
    X(COS,         FI__FLOATS,    cos(a),          "cos#($)", \
      FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_BOUNDED | FI__IS_WAVE) \
    X(ASIN,        FI__FLOATS,    asin(a),         "asin#($)",     FI__IS_TRANSCENDENTAL) \
    X(ACOS,        FI__FLOATS,    acos(a),         "acos#($)",     FI__IS_TRANSCENDENTAL) \
    X(ATAN,        FI__FLOATS,    atan(a),         "atan#($)", \
      FI__IS_TRANSCENDENTAL | FI__NEEDS_RANGE) \
    X(TANH,        FI__FLOATS,    tanh(a),         "tanh#($)", \
      FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__IS_EXPONENTIAL) \
    X(SIGMOID,     FI__FLOATS,    fi__logistic(a), "sigmoid($)", \
      FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__IS_EXPONENTIAL) \
    X(ERF,         FI__FLOATS,    erf(a),          "erf#($)",      FI__IS_TRANSCENDENTAL) \
    X(NOT,         FI__BITS,      NAN,             "~$",           0) \
    X(ADD,         FI__NUMBERS,   a + b,           "$ + $",        FI__KEEPS_WHOLE) \
    X(SUB,         FI__NUMBERS,   a - b,           "$ - $",        FI__KEEPS_WHOLE) \
    X(MUL,         FI__NUMBERS,   a * b,           "$ * $",        FI__KEEPS_WHOLE) \
    X(DIV,         FI__NUMBERS,   a / b,           "$ / $",        0) \
    X(REM,         FI__NUMBERS,   fmod(a, b),      "fmod#($, $)",  FI__MAGNIFIES) \
    X(POW,         FI__FLOATS,    pow(a, b),       "pow#($, $)",   0) \
    X(MIN,         FI__NOT_CODES, a < b || isnan(a) ? a : b, "minimum($, $)", FI__CLAMPS) \
    X(MAX,         FI__NOT_CODES, a > b || isnan(a) ? a : b, "maximum($, $)", FI__CLAMPS) \
    X(AND,         FI__BITS,      NAN,             "$ & $",        0) \
    X(OR,          FI__BITS,      NAN,             "$ | $",        0) \
    X(XOR,         FI__BITS,      NAN,             "$ ^ $",        0) \
    X(SHIFT_LEFT,  FI__BITS,      NAN,             "shift_left($, $)", 0) \
    X(SHIFT_RIGHT, FI__BITS,      NAN,             "shift_right($, $)", 0) \
    X(RANDOM,      FI__NOT_CODES, NAN,             "random_bits($, $)", 0) \
    X(EQUAL,       FI__NOT_CODES, a == b,          "$ == $",       FI__COMPARES | FI__MAGNIFIES) \
    X(LESS,        FI__NOT_CODES, a < b,           "$ < $",        FI__COMPARES) \
    X(LESS_EQUAL,  FI__NOT_CODES, a <= b,          "$ <= $",       FI__COMPARES) \
    X(WHERE,       FI__ANY_TYPE,  NAN,             "$ ? $ : $",    FI__IS_FREE) \
    X(CUSTOM,      FI__NOT_CODES, NAN,             "",             FI__MAGNIFIES)
/* clang-format on */

#define FI__OP_ENUMERATOR(name, ...) FI__##name,
typedef enum fi__op { FI__OPS(FI__OP_ENUMERATOR) FI__OP_COUNT } fi__op;
/* In place of an op that joins an old value and a new one. */
#define FI__REPLACE FI__CAST

typedef struct fi__op_info {
    const char *name;
    unsigned takes, traits;
} fi__op_info;

static inline const fi__op_info *fi__describe_op(fi__op op) {
#define FI__OP_ROW(name, takes, real, cuda, traits) {#name, takes, traits},
    static const fi__op_info rows[] = {FI__OPS(FI__OP_ROW)};
    return &rows[op];
}

#endif
