/* One piece of work for a stream: a kernel of ours, a cuBLASLt product, or a custom operator's. */
#ifndef FI__LAUNCH_H
#define FI__LAUNCH_H

#include "codegen/memrefs.h"
#include "cuda/blas.h"
#include "cuda/jit.h"
#include "launch/roofline.h"

/* In place of an entry of the table of addresses: the stream's `fault`. */
enum { FI__FAULT_BASE = -1 };

/* An address among a launch's arguments. While planning it is an offset in `buffer`; in a finished
   plan, an offset from entry `base` of the table of addresses that a run supplies. */
typedef struct fi__reference {
    int at; /* bytes into the arguments */
    bool is_written;
    fi__buffer *buffer;
    int base;
    fi__size offset;
} fi__reference;

/* An argument that each run fills in: the low `bytes` of a size. */
typedef struct fi__size_argument {
    int at, bytes;
    fi__size size;
} fi__size_argument;

enum { FI__MOST_MAP_AXES = 5 };

/* How TMA, the tensor memory accelerator, sees a tensor, from its contiguous axis on. */
typedef struct fi__tensor_map {
    fi_type type;
    int rank;
    fi__size sizes[FI__MOST_MAP_AXES], strides[FI__MOST_MAP_AXES - 1]; /* strides in bytes */
    uint32_t box[FI__MOST_MAP_AXES]; /* with `gathers_taps`, channels and pixels */
    uint32_t steps[FI__MOST_MAP_AXES];
    bool gathers_taps;
    fi__size first_corner[2], last_corner[2]; /* of the windows, from the tensor's own corners */
} fi__tensor_map;

typedef struct fi__launch {
    fi__kernel *kernel;
    fi__gemm *gemm;     /* in place of a kernel; the arguments are its operands */
    fi__custom *custom; /* the same; the arguments are its inputs, outputs and workspace */
    fi__size blocks, threads[2], shared_bytes;
    int cluster; /* blocks that work together, if it is more than 1 */
    char *arguments;
    size_t argument_bytes;
    FI__ARRAY(fi__reference) references;
    FI__ARRAY(fi__size_argument) size_arguments;
    FI__ARRAY(fi__tensor_map) maps; /* the first references are passed as these */
    /* While planning: the places of the arguments that its kernel can take from the argument table,
       and that of its pointer to them. */
    fi__ints table_fields;
    int table_at;
    bool reads_table, writes_table;
    bool allows_spare_blocks; /* past `blocks`, which do nothing */
    bool takes_any_data;      /* so it may be timed on scratch memory */
    /* It relies on L1, which a multiprocessor cannot resize while another kernel is on it. */
    bool forbids_overlap;

    const fi__origin *origin; /* only while planning */
    const char *tactic;
    const char *boundary, *why_in_floats; /* literals; the second may be NULL */
    const char *label; /* of its range in Nsight; NULL unless that is listening */
    const fi_candidate_info *candidates;
    int candidate_count;
    fi__work work;
} fi__launch;

typedef FI__ARRAY(fi__launch) fi__launches;

/* A custom operator's work may be anything, and kernels read the table before they wait. */
static inline bool fi__may_be_overlapped(const fi__launch *launch) {
    return !launch->custom && !launch->writes_table;
}

typedef FI__ARRAY(fi__size *) fi__size_places;

/* Every size that issuing it reads. */
FI__LIB fi__size_places fi__sizes_in_launch(fi__job *job, fi__launch *launch);
FI__LIB void fi__keep_launch_sizes(fi__job *job, fi__recording *recording, fi__launch *launch);

/* False if cuBLASLt refuses any. */
FI__LIB bool fi__prepare_products(fi__job *job, fi__blas *blas, const fi__launches *launches);
/* Adds those that are not loaded. */
FI__LIB void fi__list_absent_kernels(fi__job *job, const fi__launches *launches,
                                     fi__kernel_list *kernels);
/* With `may_overlap`, programmatic dependent launch may start it before the last has ended. For
   `values`, see fi__value_in. The launch is not changed, so threads may share it. */
FI__LIB void fi__issue(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                       const fi__address *bases, const int64_t *values, bool may_overlap);
/* The same for one of a row of launches, but a refusal by cuBLASLt only sets `is_refused`. From
   then on only products are issued, so that one attempt finds all that it refuses. */
FI__LIB void fi__try_issuing(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                             const fi__address *bases, const int64_t *values, bool may_overlap,
                             bool *is_refused);

#endif
