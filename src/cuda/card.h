/* What is known of a GPU: its instructions, limits and rates. Passes, cost models and the profiler
   all read this, and none has figures for a card of its own. */
#ifndef FI__CARD_H
#define FI__CARD_H

#include "base/job.h"

enum {
    FI__OLDEST_CAPABILITY = 75,
    /* Passes split long sums by this on every card, as a small one only takes more waves. */
    FI__BLOCKS_TO_FILL_A_GPU = 256
};

/* The shared memory that each block costs beyond what it asks for. */
#define FI__SYSTEM_SHARED_BYTES 1024

enum {
    FI__HAS_MMA = 1, /* mma.sync m16n8k16, TF32, bfloat16 and cp.async; Turing has m16n8k8 */
    /* Programmatic dependent launch (PDL): a kernel may start while the one before it finishes. */
    FI__HAS_PDL = 2,
    FI__HAS_WGMMA = 4, /* with thread block clusters */
    FI__HAS_FP8 = 8,   /* tensor cores that multiply 8-bit floats */
    FI__HAS_TMA = 16,  /* the tensor memory accelerator */
    FI__ONE_ARCHITECTURE = FI__HAS_WGMMA,
    FI__NOT_PORTABLE = FI__HAS_WGMMA | FI__HAS_TMA /* what the option `portable` does without */
};

/* Arithmetic that has a rate of its own. TF32, half precision and bytes are on the tensor cores. */
typedef enum fi__unit {
    FI__FLOAT_UNIT,
    FI__DOUBLE_UNIT,
    FI__TF32_UNIT,
    FI__HALF_UNIT,
    FI__BYTE_UNIT, /* int8, and fp8 where the card has it */
    FI__UNIT_COUNT
} fi__unit;

/* Rates are peaks, for each microsecond, at the highest clocks. */
typedef struct fi__card {
    int capability; /* such as 90 */
    unsigned features;
    int multiprocessors;
    int shared_bytes; /* the most that one block may have */
    double cycles;
    double memory_rate, cache_bytes;                             /* of device memory, and of L2 */
    double flops_per_cycle[FI__UNIT_COUNT], mma_flops_per_cycle; /* of one multiprocessor */
    bool slows_wide_sums; /* its tensor cores add in float16 at twice those rates */
} fi__card;

/* The best-known card of the nearest architecture that is no newer. */
FI__LIB fi__card fi__typical_card(int capability);
/* The same for a name such as "sm_90". */
FI__LIB fi__card fi__card_named(fi__job *job, const char *architecture);

/* Mends the figures that a driver gives wrongly or not at all, once the others are in. */
FI__LIB void fi__correct_card(fi__card *card, const char *name);
/* Leaves a card only the features and shared memory of `other`. Its size and rates stay. */
FI__LIB void fi__narrow_card(fi__job *job, fi__card *card, const fi__card *other);

static inline double fi__flop_rate(const fi__card *card, fi__unit unit) {
    return card->flops_per_cycle[unit] * card->cycles * card->multiprocessors;
}

/* Whether its tensor cores take operands of this float type; float32 as TF32. */
static inline bool fi__has_mma_for(const fi__card *card, fi_type type) {
    return type == FI_F16 || card->features & FI__HAS_MMA;
}

/* Under matrix work, a card's power limit holds its clock below the highest. */
static inline double fi__sustained_cycles(const fi__card *card) { return 0.8838 * card->cycles; }

/* What a kernel takes to start and to end. */
static inline double fi__launch_microseconds(const fi__card *card) { return 2970 / card->cycles; }

/* The time to move `bytes` through device memory, with the launch. */
static inline double fi__streaming_microseconds(const fi__card *card, double bytes) {
    const double share_of_peak = 0.7875;
    return fi__launch_microseconds(card) + bytes / (share_of_peak * card->memory_rate);
}

/* What NVIDIA recommends for cuBLASLt. */
static inline size_t fi__blas_workspace_bytes(const fi__card *card) {
    return (size_t)(card->capability >= 90 ? 32 : 4) << 20;
}

/* The most that each of several blocks on one multiprocessor may ask for. */
static inline int fi__shared_bytes_each(const fi__card *card, int blocks) {
    return (card->shared_bytes + FI__SYSTEM_SHARED_BYTES) / blocks - FI__SYSTEM_SHARED_BYTES;
}

#endif
