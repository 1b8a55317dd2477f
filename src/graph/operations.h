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
    FI__COMPARES = 1,          /* and so gives bool */
    FI__RETYPES = 2,           /* its result's type is its node's, and not its operand's */
    FI__IS_FREE = 4,           /* it counts as no FLOP */
    FI__IS_TRANSCENDENTAL = 8, /* a routine of many instructions and registers */
    /* The precision pass reads the rest. */
    FI__MAGNIFIES = 16,       /* the rounding of its operand */
    FI__SHRINKS = 32,         /* an operand beyond float16's range comes back into it */
    FI__IS_BOUNDED = 64,      /* or nearly, as a logarithm is: its result is no spectrum */
    FI__NEEDS_RANGE = 128,    /* it tells apart operands far too small for float16 */
    FI__IS_EXPONENTIAL = 256, /* the range of its result asks none of its operand */
    FI__KEEPS_WHOLE = 512     /* whole operands give a whole result */
};

/* X(name, operands, the kinds that it takes, traits). Operands share one type, but for WHERE's
   first. DIV and REM truncate as in C, but integers give 0 for a divisor of 0. ROUND takes ties to
   even. ROUND_TF32 keeps 10 bits of fraction. MIN and MAX pass NaN on. NOT, AND, OR and XOR are
   bitwise, and logical on bool. Integers wrap. Shifts are as ONNX's BitShift. RANDOM gives 64
   random bits for a uint64 key and counter. CUSTOM is the expression of `custom`, with up to three
   operands of any types. reference/scalar.c computes each, and codegen/source.c spells it in CUDA.
 */
/* clang-format off */
#define FI__OPS(X) \
    X(CAST,        1, FI__ANY_TYPE,  FI__RETYPES | FI__IS_FREE | FI__KEEPS_WHOLE) \
    X(BITCAST,     1, FI__ANY_TYPE,  FI__RETYPES | FI__IS_FREE) \
    X(NEG,         1, FI__NUMBERS,   FI__IS_FREE) \
    X(ABS,         1, FI__NUMBERS,   FI__IS_FREE) \
    X(FLOOR,       1, FI__FLOATS,    FI__MAGNIFIES) \
    X(CEIL,        1, FI__FLOATS,    FI__MAGNIFIES) \
    X(ROUND,       1, FI__FLOATS,    0) \
    X(ROUND_TF32,  1, FI__FLOATS,    FI__IS_FREE) \
    X(SQRT,        1, FI__FLOATS,    FI__SHRINKS) \
    X(EXP,         1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_EXPONENTIAL) \
    X(EXPM1,       1, FI__FLOATS,    FI__IS_TRANSCENDENTAL) \
    X(LOG,         1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__NEEDS_RANGE) \
    X(LOG1P,       1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__IS_BOUNDED) \
    X(SIN,         1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_BOUNDED) \
    X(COS,         1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__MAGNIFIES | FI__IS_BOUNDED) \
    X(ASIN,        1, FI__FLOATS,    FI__IS_TRANSCENDENTAL) \
    X(ACOS,        1, FI__FLOATS,    FI__IS_TRANSCENDENTAL) \
    X(ATAN,        1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__NEEDS_RANGE) \
    X(TANH,        1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__IS_EXPONENTIAL) \
    X(SIGMOID,     1, FI__FLOATS,    FI__IS_TRANSCENDENTAL | FI__SHRINKS | FI__IS_BOUNDED | FI__IS_EXPONENTIAL) \
    X(ERF,         1, FI__FLOATS,    FI__IS_TRANSCENDENTAL) \
    X(NOT,         1, FI__BITS,      0) \
    X(ADD,         2, FI__NUMBERS,   FI__KEEPS_WHOLE) \
    X(SUB,         2, FI__NUMBERS,   FI__KEEPS_WHOLE) \
    X(MUL,         2, FI__NUMBERS,   FI__KEEPS_WHOLE) \
    X(DIV,         2, FI__NUMBERS,   0) \
    X(REM,         2, FI__NUMBERS,   FI__MAGNIFIES) \
    X(POW,         2, FI__FLOATS,    0) \
    X(MIN,         2, FI__NOT_CODES, 0) \
    X(MAX,         2, FI__NOT_CODES, 0) \
    X(AND,         2, FI__BITS,      0) \
    X(OR,          2, FI__BITS,      0) \
    X(XOR,         2, FI__BITS,      0) \
    X(SHIFT_LEFT,  2, FI__BITS,      0) \
    X(SHIFT_RIGHT, 2, FI__BITS,      0) \
    X(RANDOM,      2, FI__NOT_CODES, 0) \
    X(EQUAL,       2, FI__NOT_CODES, FI__COMPARES | FI__MAGNIFIES) \
    X(LESS,        2, FI__NOT_CODES, FI__COMPARES) \
    X(LESS_EQUAL,  2, FI__NOT_CODES, FI__COMPARES) \
    X(WHERE,       3, FI__ANY_TYPE,  FI__IS_FREE) \
    X(CUSTOM,      3, FI__NOT_CODES, FI__MAGNIFIES)
/* clang-format on */

#define FI__OP_ENUMERATOR(name, operands, takes, traits) FI__##name,
typedef enum fi__op { FI__OPS(FI__OP_ENUMERATOR) FI__OP_COUNT } fi__op;
/* In place of an op that joins an old value and a new one. */
#define FI__REPLACE FI__CAST

typedef struct fi__op_info {
    const char *name;
    int operands;
    unsigned takes, traits;
} fi__op_info;

static inline const fi__op_info *fi__describe_op(fi__op op) {
#define FI__OP_ROW(name, operands, takes, traits) {#name, operands, takes, traits},
    static const fi__op_info rows[] = {FI__OPS(FI__OP_ROW)};
    return &rows[op];
}

#endif
