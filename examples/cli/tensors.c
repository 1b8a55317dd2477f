#include "cli.h"

#include <string.h>

size_t checked_bytes(const fi_tensor *tensor, const char *subject) {
    size_t bytes = fi_type_size(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes))
            fail("%s has too large a shape", subject);
    return bytes;
}

/* ---- Files ---- */

typedef const fi_tensor_info *info_getter(const fi_model *model, int index);

static const char **npy_paths(const fi_model *model, info_getter *info, int count,
                              const char *folder) {
    const char **paths = (const char **)allocate((size_t)count, sizeof(const char *));
    for (int i = 0; i < count; i++) {
        const char *name = info(model, i)->name;
        paths[i] = format("%s/%s.npy", folder, file_stem(name));
        for (int earlier = 0; earlier < i; earlier++) {
            const char *other = info(model, earlier)->name;
            if (strcmp(paths[earlier], paths[i]) == 0 && strcmp(other, name) != 0)
                fail("\"%s\" and \"%s\" would share the file %s", other, name, paths[i]);
        }
    }
    return paths;
}

fi_tensor *read_inputs(const fi_model *model, const char *folder) {
    int count = fi_input_count(model);
    const char **paths = npy_paths(model, fi_input_info, count, folder);
    fi_tensor *inputs = (fi_tensor *)allocate((size_t)count, sizeof(fi_tensor));
    for (int i = 0; i < count; i++) inputs[i] = read_npy(paths[i], fi_input_info(model, i)->type);
    return inputs;
}

void write_outputs(const fi_model *model, const fi_tensor *outputs, const char *folder) {
    int count = fi_output_count(model);
    const char **paths = npy_paths(model, fi_output_info, count, folder);
    create_folder(folder);
    for (int i = 0; i < count; i++) write_npy(paths[i], &outputs[i]);
}

/* ---- Seeded inputs ---- */

/* The little-endian bits of a float in (0, 1], or of 0 or 1, which are valid as indices. */
static uint64_t random_element(fi_type type, uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    double value = ((*state >> 22) + 1) / 1024.0; /* exact and normal in float16 */
    float single = (float)value;
    uint64_t double_bits;
    uint32_t single_bits;
    memcpy(&double_bits, &value, sizeof value);
    memcpy(&single_bits, &single, sizeof single);
    switch (type) {
    case FI_F64: return double_bits;
    case FI_F32: return single_bits;
    case FI_BF16: return single_bits >> 16;
    case FI_F16: return (single_bits >> 13) - ((127 - 15) << 10); /* the exponent biases differ */
    default: return *state >> 31;
    }
}

/* Drawing every element of a large tensor takes seconds, so they repeat, with a prime period. */
static void fill_seeded(char *data, size_t bytes, fi_type type, uint32_t *state) {
    size_t size = fi_type_size(type), period = 65521 * size, at = 0;
    for (; at < bytes && at < period; at += size) {
        uint64_t bits = random_element(type, state);
        memcpy(data + at, &bits, size);
    }
    for (; at < bytes; at += period)
        memcpy(data + at, data, bytes - at < period ? bytes - at : period);
}

static void choose_shape(fi_tensor *tensor, const fi_tensor_info *info) {
    if (info->rank < 0) fail("input \"%s\" has no declared shape: give --inputDir", info->name);
    tensor->rank = info->rank;
    memcpy(tensor->shape, info->shape, sizeof tensor->shape);
    for (int axis = 1; axis < info->rank; axis++)
        if (info->shape[axis] < 0)
            fail("axis %d of input \"%s\" may have any size: give --inputDir", axis, info->name);
    if (info->rank > 0 && info->shape[0] < 0) {
        note("taking a batch size of 1 for input \"%s\"", info->name);
        tensor->shape[0] = 1;
    }
}

fi_tensor *generate_inputs(const fi_model *model) {
    fi_tensor *inputs = (fi_tensor *)allocate((size_t)fi_input_count(model), sizeof(fi_tensor));
    uint32_t state = 1;
    for (int i = 0; i < fi_input_count(model); i++) {
        const fi_tensor_info *info = fi_input_info(model, i);
        fi_tensor *input = &inputs[i];
        input->type = info->type;
        choose_shape(input, info);
        size_t bytes = checked_bytes(input, format("input \"%s\"", info->name));
        input->data = allocate(bytes, 1);
        fill_seeded((char *)input->data, bytes, input->type, &state);
    }
    return inputs;
}
