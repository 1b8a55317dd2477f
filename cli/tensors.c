#include "cli.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

size_t checked_bytes(const fi_tensor *tensor, const char *subject) {
    size_t bytes = fi_type_size(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t size = tensor->shape[axis];
        if (bytes && (size < 0 || (uint64_t)size > SIZE_MAX / bytes))
            fail("%s has too large a shape", subject);
        bytes *= (size_t)size;
    }
    return bytes;
}

const char *shape_text(int rank, const int64_t *shape) {
    const char *text = rank ? "" : "scalar";
    for (int axis = 0; axis < rank; axis++)
        text = format("%s%s%" PRId64, text, axis ? "x" : "", shape[axis]);
    return text;
}

const char *tensor_text(const fi_tensor *tensor) {
    return format("%s %s", fi_type_name(tensor->type), shape_text(tensor->rank, tensor->shape));
}

const char *npy_path(const char *folder, const char *name) {
    return format("%s/%s.npy", folder, file_stem(name));
}

void check_paths_differ(const fi_model *model, info_getter *info, int count, const char **paths) {
    const char **files = NEW(const char *, count);
    for (int i = 0; i < count; i++) files[i] = paths[i] ? comparable_path(paths[i]) : NULL;
    lookup sorted = new_lookup(files, count);
    for (int i = 1; i < sorted.count; i++) {
        lookup_entry a = sorted.entries[i - 1], b = sorted.entries[i];
        const char *first = info(model, a.position)->name, *second = info(model, b.position)->name;
        if (strcmp(a.name, b.name) == 0 && strcmp(first, second) != 0)
            fail("\"%s\" and \"%s\" would share the file %s", first, second, paths[b.position]);
    }
}

const char **npy_paths(const fi_model *model, info_getter *info, int count, const char *folder) {
    const char **paths = NEW(const char *, count);
    for (int i = 0; i < count; i++) paths[i] = npy_path(folder, info(model, i)->name);
    check_paths_differ(model, info, count, paths);
    return paths;
}

/* ---- Elements ---- */

/* Where a float keeps its NaN. */
typedef enum nan_style { AS_IEEE, AT_ALL_ONES, AT_MINUS_ZERO, NOWHERE } nan_style;

typedef struct small_float {
    fi_type type;
    int exponent_bits, fraction_bits, bias;
    nan_style nans;
} small_float;

static const small_float *find_small_float(fi_type type) {
    static const small_float formats[] = {
        {FI_F16, 5, 10, 15, AS_IEEE},         {FI_BF16, 8, 7, 127, AS_IEEE},
        {FI_F8_E4M3FN, 4, 3, 7, AT_ALL_ONES}, {FI_F8_E4M3FNUZ, 4, 3, 8, AT_MINUS_ZERO},
        {FI_F8_E5M2, 5, 2, 15, AS_IEEE},      {FI_F8_E5M2FNUZ, 5, 2, 16, AT_MINUS_ZERO},
        {FI_F4_E2M1, 2, 1, 1, NOWHERE},
    };
    for (int i = 0; i < COUNT(formats); i++)
        if (formats[i].type == type) return &formats[i];
    return NULL;
}

static double decode(const small_float *f, int bits) {
    int one = 1 << f->fraction_bits, sign = one << f->exponent_bits, magnitude = bits & (sign - 1);
    int exponent = magnitude / one, fraction = magnitude % one;
    double value = exponent ? ldexp(one + fraction, exponent - f->bias - f->fraction_bits)
                            : ldexp(fraction, 1 - f->bias - f->fraction_bits);
    if (f->nans == AS_IEEE && magnitude >= sign - one) value = fraction ? NAN : INFINITY;
    if (f->nans == AT_ALL_ONES && magnitude == sign - 1) value = NAN;
    if (f->nans == AT_MINUS_ZERO && bits == sign) value = NAN;
    return bits & sign ? -value : value;
}

bool is_float(fi_type type) { return type == FI_F32 || type == FI_F64 || find_small_float(type); }

size_t element_count(const fi_tensor *tensor) {
    return fi_tensor_bytes(tensor) / fi_type_size(tensor->type);
}

double element_at(const fi_tensor *tensor, size_t index) {
    const void *data = tensor->data;
    switch (tensor->type) {
    case FI_F32: return ((const float *)data)[index];
    case FI_F64: return ((const double *)data)[index];
    case FI_I4: return (((const uint8_t *)data)[index] ^ 8) - 8;
    case FI_I8: return ((const int8_t *)data)[index];
    case FI_I16: return ((const int16_t *)data)[index];
    case FI_I32: return ((const int32_t *)data)[index];
    case FI_I64: return (double)((const int64_t *)data)[index];
    case FI_U32: return ((const uint32_t *)data)[index];
    case FI_U64: return (double)((const uint64_t *)data)[index];
    default: break;
    }
    int bits = fi_type_size(tensor->type) == 1 ? ((const uint8_t *)data)[index]
                                               : ((const uint16_t *)data)[index];
    const small_float *f = find_small_float(tensor->type);
    return f ? decode(f, bits) : bits;
}

void print_element(FILE *to, const fi_tensor *tensor, size_t index) {
    double value = element_at(tensor, index);
    if (tensor->type == FI_I64) fprintf(to, "%" PRId64, ((const int64_t *)tensor->data)[index]);
    else if (tensor->type == FI_U64)
        fprintf(to, "%" PRIu64, ((const uint64_t *)tensor->data)[index]);
    else if (isnan(value)) fputs("NaN", to);
    else if (isinf(value)) fputs(value < 0 ? "-Infinity" : "Infinity", to);
    else fprintf(to, "%.*g", tensor->type == FI_F64 || !is_float(tensor->type) ? 17 : 9, value);
}
