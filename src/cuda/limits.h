/* The least work of a launch, and the least time in which a GPU could do it. */
#ifndef FI__LIMITS_H
#define FI__LIMITS_H

#include "base/hash.h"
#include "cuda/device.h"

/* Arithmetic that has a rate of its own. TF32 and half precision are on the tensor cores. */
typedef enum fi__unit {
    FI__FLOAT_UNIT,
    FI__DOUBLE_UNIT,
    FI__TF32_UNIT,
    FI__HALF_UNIT,
    FI__UNIT_COUNT
} fi__unit;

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

/* Rates are per second, at the highest clocks. All zeros stands for no GPU. */
typedef struct fi__peaks {
    double flops[FI__UNIT_COUNT];
    double memory_rate, cache_rate, cache_bytes;
} fi__peaks;

FI__LIB fi__peaks fi__peaks_of(fi__job *job, const fi__device *device);
/* Fills in the FLOPs, the bytes, and the limits that follow from them. */
FI__LIB void fi__weigh_work(const fi__work *work, const fi__peaks *peaks, fi_launch_info *info);

#endif
