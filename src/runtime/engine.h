/* Engine and tuning files. Both are a list of sections, which docs/engines.md specifies. */
#ifndef FI__ENGINE_H
#define FI__ENGINE_H

#include "base/snapshot.h"

/* The numbers are in users' files, and so never change. */
enum {
    FI__MODEL_SECTION = 1,
    FI__WEIGHTS_SECTION = 2,
    FI__KERNEL_SECTION = 3,
    FI__TUNING_SECTION = 4,
    FI__PRECISION_SECTION = 5,
    FI__PORTABLE_SECTION = 6,
    FI__NO_TUNING_SECTION = 7,
    FI__TACTIC_RULE_SECTION = 8,
    FI__UNFUSED_NODE_SECTION = 9,
    FI__FP32_NODE_SECTION = 10,
    FI__EXTRA_OUTPUT_SECTION = 11,
    FI__SHAPE_SECTION = 12,
    FI__PIXEL_BINDING_SECTION = 13,
    FI__SIGHTINGS_SECTION = 14,
    FI__STATE_BINDING_SECTION = 15,
    FI__KV_CACHE_SECTION = 16,
    FI__FP16_SUMS_SECTION = 17
};

typedef struct fi__section {
    uint64_t kind, number;
    fi__blob name, data; /* borrowed */
} fi__section;

typedef FI__ARRAY(fi__section) fi__sections;

/* ---- engine_format.c ---- */

/* Whether it starts as our files do. One of TensorRT's engines fails the job. */
FI__LIB bool fi__has_sections(fi__job *job, fi__blob file);
/* Checks the whole file, and fetches all but the data of the model and its weights. */
FI__LIB fi__sections fi__read_sections(fi__job *job, fi__blob file);
FI__LIB void fi__write_sections(fi__job *job, const char *path, const fi__sections *sections);

/* ---- engine.c ---- */

/* Returns the ONNX model that `file` is, or holds. An engine also gives `model` its records and
   its weights files, and fills in the options that are zero. */
FI__LIB fi__blob fi__unpack_model(fi__job *job, fi_model *model, fi__blob file);
/* NULL unless the model has that weights file already. */
FI__LIB const fi__blob *fi__weights_file(const fi_model *model, const char *location);
FI__LIB void fi__add_weights_file(fi__job *job, fi_model *model, const char *location,
                                  fi__blob data);
/* For the next engine that is saved. */
FI__LIB void fi__note_shapes(fi_model *model, const fi_tensor *inputs);

#endif
