/* Where stored values lie. Buffers get their addresses only when a plan is finished. */
#ifndef FI__MEMREFS_H
#define FI__MEMREFS_H

#include "base/os.h"
#include "graph/graph.h"

typedef enum fi__storage {
    FI__IN_ARENA,     /* shared with other buffers whose lifetimes do not overlap */
    FI__IN_SLOT,      /* an input or output of the segment, which may be the user's memory */
    FI__IN_WEIGHTS,   /* filled once for the model */
    FI__IN_WORKSPACE, /* cuBLASLt's */
    FI__IN_FAULT,     /* see fi__stream */
    FI__IN_SHARED     /* a block's shared memory, where a prologue leaves its result */
} fi__storage;

/* Every buffer but a slot starts and ends on a multiple of this. */
#define FI__BUFFER_ALIGNMENT 256
/* What kernels may assume of a slot. */
#define FI__SLOT_ALIGNMENT 16

typedef struct fi__buffer {
    fi__storage storage;
    fi__size bytes;
    int slot;
    bool holds_counters;               /* which must be zeros; see fi__arrival_counters */
    fi__key key;                       /* of a weight: its expression, type and layout */
    fi__blob contents;                 /* on the host, if it is filled by copying */
    const fi__origin *origin;          /* the ONNX nodes that were computed into a weight */
    struct fi__assignment *assignment; /* for the plan to fill in */
} fi__buffer;

static inline bool fi__is_filled_once(const fi__buffer *buffer) {
    return buffer->storage == FI__IN_WEIGHTS;
}

/* A tensor in memory, as in MLIR: a buffer, an offset and strides. */
typedef struct fi__memref {
    fi__buffer *buffer;
    fi_type type;
    int inner;         /* the contiguous axis */
    bool owns_padding; /* `inner` may be written up to a multiple of FI__CHANNEL_ALIGNMENT */
    fi__size offset, strides[FI_MAX_RANK]; /* in elements */
    fi__value value;         /* the tensor that is stored there, or NULL for plain bytes */
    int64_t reach;           /* for reports: how many elements a kernel that is given it touches */
    const fi__origin *views; /* of an alias: the nodes that it is read through */
} fi__memref;

/* The values that can be loaded, which grow as groups are lowered. */
typedef struct fi__memrefs {
    fi__job *job;
    fi__table by_value;
    fi__memref fault;
    fi__arena *programs; /* and their descriptors, which last only until their group is lowered */
} fi__memrefs;

/* A dense memref in a new buffer, for a weight in FI__IN_WEIGHTS and otherwise in the arena. */
FI__LIB fi__memref fi__new_memref(fi__job *job, fi__value value, fi_type type, int inner);
FI__LIB fi__memref fi__slot_memref(fi__job *job, fi__value value, int slot);
/* The same with room for `capacity` along `axis`, unless that is 0. */
FI__LIB fi__memref fi__state_memref(fi__job *job, fi__value value, int slot, int axis,
                                    int64_t capacity);
FI__LIB const fi__memref *fi__fault_memref(fi__memrefs *memrefs);
/* NULL if the value has to be computed. Inputs and constants always have one. */
FI__LIB const fi__memref *fi__memref_of(fi__memrefs *memrefs, fi__value value);
FI__LIB void fi__set_memref(fi__memrefs *memrefs, fi__value value, const fi__memref *memref);

static inline fi__key fi__storage_key(const fi__buffer *buffer) {
    return fi__mix(buffer->key, buffer->storage);
}

#endif
