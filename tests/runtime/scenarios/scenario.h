/* Uses the C API as an application would: scenarios SCENARIO MODEL.

   The model takes an image of n x 4 x h x w and rows of m x 8, and gives two outputs of the same
   shapes. The same model on the CPU says what they should be. */
#ifndef SCENARIO_H
#define SCENARIO_H

#include "../../../src/api.h"
#include "../../support/cuda_loader.h"

#include <string.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define SUCCEEDS(call)                                                                             \
    do {                                                                                           \
        fi_error error;                                                                            \
        if ((call) != FI_OK) fprintf(stderr, "%s\n", error.message);                               \
        CHECK(error.status == FI_OK && !error.message[0]);                                         \
    } while (0)

enum { MOST_FLOATS = 4096, GUARD_WORDS = 8, GUARD = 0x7fc0beef };

typedef struct size {
    int n, h, w, m;
} size;

extern const size SIZES[4];

/* A pair of tensors with storage of their own on the host. */
typedef struct pair {
    fi_tensor tensors[2];
    float floats[2][MOST_FLOATS];
} pair;

/* A pair on the device, `skew` floats past an aligned address, between guard words. */
typedef struct device_pair {
    fi_tensor tensors[2];
    fi__address allocations[2];
} device_pair;

extern const char *model_path;
extern fi_model *model, *reference;
extern void *stream;

fi_options exact_options(int device);
fi_model *load(fi_options options);
fi_context *create(fi_model *owner, void *callers_stream);
fi_tensor *fill(pair *p, size s, unsigned seed);
fi__address address_of(const fi_tensor *tensor);
fi_tensor *fetch(pair *to, const fi_tensor *from);
void check_outputs(const fi_tensor *host_inputs, const fi_tensor *outputs);
void run_and_check(fi_context *context, size s, unsigned seed);
device_pair allocate_like(const fi_tensor *host, int skew);
void start_upload(const device_pair *to, const fi_tensor *from, void *on);
void check_guards_and_free(const device_pair *p);

typedef struct scenario {
    const char *name; /* NULL at the end of a list */
    void (*run)(fi_context *context);
} scenario;

#define SCENARIO(name)                                                                             \
    { #name, name }

extern const scenario TENSOR_SCENARIOS[], STREAM_SCENARIOS[], MEMORY_SCENARIOS[], SHAPE_SCENARIOS[],
    CUSTOM_SCENARIOS[], OPTIONAL_SCENARIOS[], STATE_SCENARIOS[], EMBEDDING_SCENARIOS[];

#endif
