/* The one append to a KV cache, whichever operator spells it. */
#ifndef FI__KV_CACHE_H
#define FI__KV_CACHE_H

#include "import/operators/expressions.h"

/* The position of the first of a step's tokens. */
typedef struct fi__step_start {
    fi__size common;  /* to the whole batch, unless `by_row` is given */
    fi__value by_row; /* int64, of the operands' rank, and of size 1 on all axes but the batch */
} fi__step_start;

static inline fi__step_start fi__common_start(fi__size position) {
    fi__step_start start = {position, NULL};
    return start;
}

/* The int64 positions of `count` tokens, along `axis` of a tensor of `rank` axes. */
FI__LIB fi__value fi__step_positions(fi__graph *g, fi__step_start start, fi__size count, int axis,
                                     int rank);

/* `starts` as they are, but the run fails unless `count` tokens from each on lie within `room`. */
FI__LIB fi__value fi__checked_starts(fi__graph *g, fi__value starts, fi__size count, fi__size room);

/* What follows the new tokens. */
typedef enum fi__kv_tail {
    FI__ZERO_TAIL,
    FI__KEPT_TAIL,
    FI__RING_TAIL /* kept too, and tokens that pass the end go on at the beginning */
} fi__kv_tail;

typedef struct fi__kv_write {
    int axis;
    fi__step_start
        start; /* within the past, and by row only if there are tokens; see fi__checked_starts */
    fi__size length; /* of the result, and at least the past's */
    fi__kv_tail tail;
} fi__kv_write;

/* `past` with `fresh` written into it. They differ only along the axis. NULL is an empty past. */
FI__LIB fi__value fi__append_to_cache(fi__graph *g, fi__value past, fi__value fresh,
                                      const fi__kv_write *write);
/* The write that puts `fresh` after the whole of `past`, both [batch, heads, position, width]. */
FI__LIB fi__kv_write fi__write_at_end(fi__value past, fi__value fresh);

#endif
