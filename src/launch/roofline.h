/* The roofline: the least work of a launch, and the least time in which a GPU could do it. */
#ifndef FI__ROOFLINE_H
#define FI__ROOFLINE_H

#include "base/hash.h"
#include "cuda/card.h"

typedef struct fi__touched {
    fi__key key;
    fi_operand_info info;
    double elements;   /* those that are touched */
    bool is_uncertain; /* the data decides, and it may be far fewer */
} fi__touched;

typedef struct fi__work {
    FI__ARRAY(fi__touched) operands;
    double flops[FI__UNIT_COUNT];
    bool is_copy;
} fi__work;

/* Fills in the FLOPs and the bytes and, unless `card` is NULL, the limits that follow from them. */
FI__LIB void fi__weigh_work(const fi__work *work, const fi__card *card, fi_launch_info *info);

#endif
