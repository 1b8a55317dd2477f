/* The tensors that a file holds, in any of their forms, as dense ones. */
#include "import/script.h"

#include "base/snapshot.h"
#include "base/text.h"

/* A few bytes can describe a sparse tensor of any size. Together they may grow to so many times
   their values, and by as much again as an ONNX file can hold. */
enum { FI__SPARSE_GROWTH = 100, FI__SPARSE_ALLOWANCE = INT32_MAX };

/* ---- Sparse tensors ---- */

static void fi__count_dense_bytes(fi__densifier *d, const onnx_tensor *values, size_t bytes) {
    if (bytes / FI__SPARSE_GROWTH > values->size)
        d->excess_bytes += bytes - values->size * FI__SPARSE_GROWTH;
    if (d->excess_bytes > FI__SPARSE_ALLOWANCE)
        fi__fail(d->job, FI_ERROR_UNSUPPORTED,
                 "sparse tensor \"%s\" is too large: with its zeros it takes %zu bytes, and a "
                 "model's sparse tensors may take 2 GiB more than %d times their values",
                 values->name, bytes, FI__SPARSE_GROWTH);
}

/* Of value `at` in the dense tensor. The file gives either that, or its coordinates. */
static size_t fi__dense_position(fi__job *job, const onnx_sparse_tensor *sparse, int64_t at) {
    const onnx_tensor *indices = &sparse->indices;
    bool is_flat = indices->rank == 1;
    int64_t width = is_flat ? 1 : sparse->rank, position = 0;
    for (int axis = 0; axis < width; axis++) {
        int64_t size = is_flat ? (int64_t)sparse->element_count : sparse->dims[axis];
        int64_t index =
            fi__read_number((fi_type)indices->element_type, indices->data, at * width + axis)
                .integer;
        if (index < 0 || index >= size)
            fi__fail(
                job, FI_ERROR_MODEL,
                "sparse tensor \"%s\" has index %lld, which is out of range for a size of %lld",
                sparse->values.name, (long long)index, (long long)size);
        position = position * size + index;
    }
    return (size_t)position;
}

const onnx_tensor *fi__densify(fi__densifier *d, const onnx_sparse_tensor *sparse) {
    fi__job *job = d->job;
    const onnx_tensor *values = &sparse->values;
    fi__key key = fi__mix(0, (uintptr_t)sparse);
    onnx_tensor *dense = (onnx_tensor *)fi__table_get(&d->made, key);
    if (dense) return dense;
    size_t width = (size_t)onnx_element_bits(values->element_type) / 8;
    if (!width)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "sparse tensor \"%s\" has type %s, which is not supported", values->name,
                 onnx_element_name(values->element_type));
    dense = FI__COPY(job, d->arena, onnx_tensor, values, 1);
    dense->rank = sparse->rank;
    dense->dims = sparse->dims;
    dense->element_count = sparse->element_count;
    dense->size = sparse->element_count * width;
    fi__count_dense_bytes(d, values, dense->size);
    char *data = FI__KEEP(job, d->arena, char, FI__MAX(dense->size, 1));
    for (size_t at = 0; at < values->element_count; at++)
        memcpy(data + fi__dense_position(job, sparse, (int64_t)at) * width,
               (const char *)values->data + at * width, width);
    dense->data = data;
    fi__table_put(job, &job->scratch, &d->made, key, dense);
    return dense;
}

/* ---- Constant nodes ---- */

static const onnx_attribute *fi__value_of_constant(const onnx_node *node) {
    bool is_constant = !*node->domain && fi__equal_strings(node->op_type, "Constant");
    return is_constant && node->attribute_count == 1 ? node->attributes : NULL;
}

const onnx_node *fi__with_dense_value(fi__densifier *d, const onnx_node *node) {
    const onnx_attribute *value = fi__value_of_constant(node);
    if (!value || !value->sparse_tensors || value->count != 1) return node;
    onnx_attribute dense = *value;
    dense.name = "value";
    dense.kind = ONNX_ATTRIBUTE_TENSOR;
    dense.tensors = fi__densify(d, value->sparse_tensors);
    dense.sparse_tensors = NULL;
    onnx_node *copy = FI__COPY(d->job, d->arena, onnx_node, node, 1);
    copy->attributes = FI__COPY(d->job, d->arena, onnx_attribute, &dense, 1);
    return copy;
}

const onnx_tensor *fi__tensor_of_constant(fi__job *job, fi__arena *arena, const onnx_node *node) {
    const onnx_attribute *value = fi__value_of_constant(node);
    if (!value || !(value->ints || value->floats)) return value ? value->tensors : NULL;
    onnx_tensor *tensor = FI__KEEP(job, arena, onnx_tensor, 1);
    tensor->name = tensor->location = "";
    int64_t length = value->count;
    tensor->element_type = value->ints ? ONNX_INT64 : ONNX_FLOAT;
    tensor->rank = value->kind == ONNX_ATTRIBUTE_INTS || value->kind == ONNX_ATTRIBUTE_FLOATS;
    tensor->dims = FI__COPY(job, arena, int64_t, &length, 1);
    tensor->element_count = (size_t)length;
    tensor->data = value->ints ? (const void *)value->ints : (const void *)value->floats;
    tensor->size = (size_t)length * (value->ints ? sizeof *value->ints : sizeof *value->floats);
    return tensor;
}

const onnx_tensor *fi__stored_tensor(fi__job *job, const fi__name *name, const fi__step *steps) {
    return name->producer < 0
               ? name->initializer
               : fi__tensor_of_constant(job, &job->scratch, steps[name->producer].node);
}

bool fi__are_equal_tensors(fi__job *job, const onnx_tensor *a, const onnx_tensor *b) {
    if (a->element_type != b->element_type || a->rank != b->rank) return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->dims[axis] != b->dims[axis]) return false;
    fi__blob both[] = {{a->data, a->size}, {b->data, b->size}};
    for (int i = 0; i < FI__COUNT(both); i++) fi__page_in_evictable(job, both[i]);
    return a->data == b->data || memcmp(a->data, b->data, a->size) == 0;
}
