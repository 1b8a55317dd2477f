/* A kernel's descriptor: a program, the skeleton of code around it, compile-time settings and
   arguments. Its text holds only structure; sizes, strides, scalars and pointers are arguments, so
   one kernel serves many shapes. Every name that it is given is a literal. */
#ifndef FI__KERNEL_DESC_H
#define FI__KERNEL_DESC_H

#include "codegen/program.h"

#define FI__BLOCK_THREADS 256

/* A member of the kernel's one parameter, `Arguments`. */
typedef struct fi__field {
    const char *type, *prefix, *name; /* with no name, it is called after its position */
    int size, at;                     /* bytes */
    fi__size bits;                    /* for a pointer, the offset in `buffer` */
    fi__buffer *buffer;
    bool is_written;
    const fi__memref *memref; /* of a pointer that has a name */
    int count;                /* of an array's elements; or 0 */
} fi__field;

typedef struct fi__setting {
    const char *name;
    int64_t value;
    fi_type type; /* if set, it is a typedef */
    int is_macro;
} fi__setting;

typedef enum fi__skeleton {
    FI__PLAIN_SKELETON,    /* a kernel in src/kernels/ that needs only settings and arguments */
    FI__MAP_SKELETON,      /* a thread for each `item` */
    FI__REDUCE_SKELETON,   /* a team of threads for each `item` shares its steps */
    FI__EPILOGUE_SKELETON, /* a kernel in src/kernels/ gives `total` at the place `at` */
    FI__OPERAND_SKELETON   /* such a kernel asks for `operand` there */
} fi__skeleton;

typedef struct fi__kernel_desc {
    fi__program *program;
    fi__skeleton skeleton;
    const char *name; /* of the function; for an epilogue, also of the file that defines it */
    fi__size items;
    fi__op store_op; /* unless it is FI__REPLACE, stores are atomic updates, of one lane */

    /* With an epilogue: what a `team` computes for each row of an operand, into shared memory. It
       has the lanes of `program`, and its totals take no loop. */
    fi__program *prologue;

    fi__expr operand; /* in float32; an epilogue may have one too, which `finish` hands back */

    int most_threads; /* reductions */
    fi__size steps;
    bool is_unrolled;      /* one thread takes all steps, whose number is built in */
    bool lanes_are_summed; /* lanes lie along the steps, as do neighbouring threads */

    /* Its code starts with `a = resolved(given)`, which adds to each varying field an entry of the
       field `table`, unless that is NULL. See tactics/argument_table.c. */
    bool reads_table;

    FI__ARRAY(fi__setting) settings;
    FI__ARRAY(fi__field) fields;
    const char *prefix; /* for the names of the next fields, or NULL */
    int argument_bytes;
} fi__kernel_desc;

FI__LIB void fi__set(fi__kernel_desc *d, const char *name,
                     int64_t value); /* a compile-time constant */
FI__LIB void fi__set_macro(fi__kernel_desc *d, const char *name, int64_t value);
FI__LIB void fi__pass_int(fi__kernel_desc *d, const char *name, fi__size value);
static inline void fi__pass_fixed(fi__kernel_desc *d, const char *name, int64_t value) {
    fi__pass_int(d, name, fi__fixed(value));
}
FI__LIB void fi__pass_long(fi__kernel_desc *d, const char *name, fi__size value);
/* Room for an array of them, which the launch fills in. Returns where it starts. */
FI__LIB int fi__pass_longs(fi__kernel_desc *d, const char *name, int count);
/* As an `Index`, so the program's `is_wide` must be settled. */
FI__LIB void fi__pass_size(fi__kernel_desc *d, const char *name, fi__size value);
FI__LIB void fi__pass_divisor(fi__kernel_desc *d, const char *name, fi__size divisor);
FI__LIB void fi__pass_pointer(fi__kernel_desc *d, const char *name, const fi__memref *memref);
FI__LIB void fi__pass_output(fi__kernel_desc *d, const char *name, const fi__memref *memref);
FI__LIB void fi__pass_float(fi__kernel_desc *d, const char *name, float value);
/* A typedef of the type in which elements of `type` are stored. */
FI__LIB void fi__set_type(fi__kernel_desc *d, const char *name, fi_type type);
/* Reserves room for a descriptor of the tensor at `memref`. It must be the first field. */
FI__LIB void fi__pass_tensor_map(fi__kernel_desc *d, const char *name, const fi__memref *memref);

static inline bool fi__is_varying(const fi__field *field) {
    return !fi__is_fixed(field->bits) || (field->buffer && field->buffer->storage == FI__IN_SLOT);
}

static inline bool fi__is_in_shared(fi__expr access) {
    return access->memref->buffer->storage == FI__IN_SHARED;
}

/* The same descriptor, as the row kernel that its prologue is. */
static inline fi__kernel_desc fi__prologue_desc(const fi__kernel_desc *d) {
    fi__kernel_desc rows = *d;
    rows.program = d->prologue;
    rows.skeleton = FI__REDUCE_SKELETON;
    return rows;
}

/* The lanes that an access may touch, or NULL for all. */
FI__LIB fi__expr fi__tail_of(const fi__program *p, fi__expr access);

/* Whether a factor in a sum is in the text, and not an argument. */
static inline bool fi__is_built_in(const fi__program *p, fi__size factor) {
    return fi__surely_is(factor, 1) || fi__surely_is(factor, -1) || fi__surely_is(factor, p->lanes);
}

static inline bool fi__is_fetched(fi__expr e) {
    return e->form == FI__LOAD && e->is_vector && e->phase == FI__BEFORE_ANCHOR;
}

/* The registers that an epilogue's loads fill, for one vector of channels at several pixels. */
FI__LIB int fi__fetched_registers(const fi__program *p, int pixels);

/* Adds the program's own fields, and returns a key that stands for the text in this process. */
FI__LIB fi__key fi__complete_desc(fi__kernel_desc *d);
/* A name for the function of a completed descriptor, such as "conv_mma_add_max_0f3a9c71". Layers
   share kernels, so it tells only what the text does. */
FI__LIB const char *fi__kernel_symbol(const fi__kernel_desc *d);
/* The text of a completed descriptor, in scratch memory. */
FI__LIB const char *fi__kernel_text(const fi__kernel_desc *d, const char *symbol);

#endif
