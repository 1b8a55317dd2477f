/* Seeded values that a model will accept. Only an input's name tells what it stands for. */
#include "cli.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

typedef enum role { NUMBERS, MASK, CACHE_SWITCH, LENGTH, PIXELS, INDICES } role;

static role role_of(const fi_tensor *tensor, const char *name) {
    char *lower = format("%s", name);
    for (char *at = lower; *at; at++) *at = (char)tolower((unsigned char)*at);
    if (strstr(lower, "mask")) return MASK;
    if (strstr(lower, "use_cache")) return CACHE_SWITCH;
    if (is_float(tensor->type)) return NUMBERS;
    if (tensor->type == FI_U8 && tensor->rank >= 3) return PIXELS;
    bool is_length = strstr(lower, "length") || matches("*len", lower) || matches("*lens", lower);
    return is_length && fi_type_size(tensor->type) >= 4 ? LENGTH : INDICES;
}

/* ---- Lengths ---- */

static size_t common_start(const char *a, const char *b) {
    size_t length = 0;
    while (a[length] && a[length] == b[length]) length++;
    return length;
}

/* The input that "phone_lengths" measures is "phone", or else the first with two axes. */
static int measured_input(const fi_model *model, const fi_tensor *inputs, int lengths) {
    const char *name = input_info(model, lengths)->name;
    int best = -1;
    for (int i = 0; i < all_input_count(model); i++) {
        if (i == lengths || inputs[i].rank < 2) continue;
        if (best < 0 || common_start(name, input_info(model, i)->name) >
                            common_start(name, input_info(model, best)->name))
            best = i;
    }
    return best;
}

/* The time axis is not the batch, and is likelier to be one that varies. Of several, the shortest
   gives a length that is valid whichever it is. */
static int64_t full_length(const fi_model *model, const fi_tensor *inputs, int lengths) {
    int measured = measured_input(model, inputs, lengths);
    if (measured < 0) return 1;
    const fi_tensor_info *info = input_info(model, measured);
    int64_t batch = (int64_t)element_count(&inputs[lengths]), varying = 0, fixed = 0;
    bool has_met_batch = false;
    for (int axis = 0; axis < inputs[measured].rank; axis++) {
        int64_t size = inputs[measured].shape[axis];
        bool varies = axis >= info->rank || info->shape[axis] < 0;
        int64_t *shortest = varies ? &varying : &fixed;
        if (size == batch && !has_met_batch) has_met_batch = true;
        else if ((varies || size > 1) && (!*shortest || size < *shortest)) *shortest = size;
    }
    return varying ? varying : fixed ? fixed : 1;
}

/* A merged decoder has a branch for its first step, when the states that it holds are empty. */
static bool has_cache(const fi_model *model, const fi_tensor *inputs) {
    for (int i = first_state(model); i < all_input_count(model); i++)
        if (fi_tensor_bytes(&inputs[i])) return true;
    return !fi_state_count(model);
}

/* ---- Elements ---- */

/* The little-endian bits of a number in (0, 1] that is normal in float16. The narrower floats take
   the code 0 or 1. */
static uint64_t bits_of(fi_type type, double value) {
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
    default: return value > 0.5;
    }
}

typedef struct source {
    role kind;
    int64_t length;
    bool has_cache;
    uint32_t state;
} source;

static uint64_t next_element(source *from, fi_type type) {
    from->state = from->state * 1664525 + 1013904223;
    switch (from->kind) {
    case MASK: return bits_of(type, 1);
    case CACHE_SWITCH: return from->has_cache ? bits_of(type, 1) : 0;
    case LENGTH: return (uint64_t)from->length;
    case PIXELS: return from->state >> 24;
    default: return bits_of(type, ((from->state >> 22) + 1) / 1024.0);
    }
}

/* Drawing every element of a large tensor takes seconds, so they repeat, with a prime period. */
static void fill(char *data, size_t bytes, fi_type type, source *from) {
    size_t size = fi_type_size(type), period = 65521 * size, at = 0;
    for (; at < bytes && at < period; at += size) {
        uint64_t bits = next_element(from, type);
        memcpy(data + at, &bits, size);
    }
    for (; at < bytes; at += period)
        memcpy(data + at, data, bytes - at < period ? bytes - at : period);
}

void make_up_values(const fi_model *model, input_set *inputs) {
    source from = {NUMBERS, 0, has_cache(model, inputs->tensors), 1};
    for (int i = 0; i < all_input_count(model); i++) {
        if (!inputs->is_made_up[i]) continue;
        const char *name = input_info(model, i)->name;
        fi_tensor *input = &inputs->tensors[i];
        size_t bytes = checked_bytes(input, format("input \"%s\"", name));
        from.kind = role_of(input, name);
        if (from.kind == LENGTH) {
            from.length = full_length(model, inputs->tensors, i);
            note("taking the value %" PRId64 " for input \"%s\"", from.length, name);
        }
        input->data = allocate(bytes, 1);
        fill((char *)input->data, bytes, input->type, &from);
    }
}

bool zero_made_up_indices(const fi_model *model, input_set *inputs) {
    bool has_any = false;
    for (int i = 0; i < all_input_count(model); i++) {
        fi_tensor *input = &inputs->tensors[i];
        role kind = role_of(input, input_info(model, i)->name);
        if (!inputs->is_made_up[i] || (kind != INDICES && kind != PIXELS)) continue;
        memset(input->data, 0, fi_tensor_bytes(input));
        has_any = true;
    }
    return has_any;
}
