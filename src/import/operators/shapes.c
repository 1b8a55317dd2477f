/* Operators that rearrange or repeat all of their input. */
#include "import/operators/operator.h"

static fi__value fi__import_identity(fi__graph *g, const fi__onnx_call *call) {
    (void)g;
    return call->in[0];
}

/* The product of the sizes other than 0. */
static fi__size fi__nonzero_volume(const fi__onnx_call *call, const fi__shape *shape) {
    fi__size volume = fi__fixed(1);
    for (int axis = 0; axis < shape->rank; axis++)
        if (!fi__guard_is(shape->dims[axis], 0))
            volume = fi__checked_product(call, volume, shape->dims[axis]);
    return volume;
}

/* What -1 stands for beside `others`. If those are empty, as with a batch of none, any size would
   do, so it is the one that it would be without the empty axes. */
static fi__size fi__inferred_size(const fi__onnx_call *call, const fi__shape *others) {
    const fi__shape *whole = &call->in[0]->shape;
    fi__size part = fi__nonzero_volume(call, others);
    bool is_empty = fi__guard_is(fi__elements(others), 0);
    fi__size total = is_empty ? fi__nonzero_volume(call, whole) : fi__elements(whole);
    FI__REQUIRE(call, fi__guard_multiple(total, part),
                "cannot reshape %s: the sizes beside -1 hold %lld elements",
                fi__shape_text(call->job, whole), (long long)fi__elements(others).value);
    return fi__size_div(total, part);
}

static fi__value fi__import_reshape(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__sizes sizes = fi__known_sizes(call, 1, "shape");
    fi__shape shape = FI__ZERO;
    int inferred = -1;
    for (int axis = 0; axis < sizes.count; axis++) {
        fi__size size = sizes.items[axis];
        if (fi__guard_is(size, 0) && !fi__int_attribute(call, "allowzero", 0))
            size = fi__dim(x, fi__resolve_axis(call, axis, fi__rank(x)));
        if (fi__guard_is(size, -1)) {
            FI__REQUIRE(call, inferred < 0, "the shape has more than one -1");
            inferred = axis;
            size = fi__fixed(1);
        }
        fi__append_dim(g->job, &shape, size);
    }
    if (inferred >= 0) shape.dims[inferred] = fi__inferred_size(call, &shape);
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_flatten(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rank = fi__rank(x);
    int axis =
        fi__int_attribute(call, "axis", 1) == rank ? rank : fi__axis_attribute(call, 1, rank);
    fi__shape shape = {2, {fi__span(&x->shape, 0, axis), fi__span(&x->shape, axis, rank)}};
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_squeeze(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    unsigned units = 0;
    for (int axis = 0; axis < fi__rank(x); axis++) units |= (unsigned)fi__is_unit(x, axis) << axis;
    unsigned axes = listed.count ? fi__axis_mask(call, listed, fi__rank(x)) : units;
    FI__REQUIRE(call, !(axes & ~units), "cannot squeeze an axis of %s whose size is not 1",
                fi__dims_text(call, x));
    return fi__drop_axes(g, x, axes);
}

static fi__value fi__import_unsqueeze(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    FI__REQUIRE(call, listed.items, "\"axes\" is missing");
    if (listed.count > FI_MAX_RANK - fi__rank(x))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "the result has more than %d axes", FI_MAX_RANK);
    fi__shape shape = {fi__rank(x) + listed.count, {FI__ZERO}};
    unsigned added = 0;
    fi__ints axes = fi__resolve_axes(call, listed, shape.rank);
    FI__EACH (int, axis, axes) added |= 1u << *axis;
    for (int axis = 0, source = 0; axis < shape.rank; axis++)
        shape.dims[axis] = added >> axis & 1 ? fi__fixed(1) : fi__dim(x, source++);
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_transpose(fi__graph *g, const fi__onnx_call *call) {
    int rank = fi__rank(call->in[0]);
    fi__integers listed = fi__ints_attribute(call, "perm");
    fi__ints order = fi__resolve_axes(call, listed, rank);
    fi__require_entries(call, "perm", order.count, rank);
    for (int axis = 0; !listed.items && axis < rank; axis++) order.items[axis] = rank - 1 - axis;
    return fi__transpose(g, call->in[0], order.items);
}

static fi__value fi__import_expand(fi__graph *g, const fi__onnx_call *call) {
    fi__sizes sizes = fi__known_sizes(call, 1, "shape");
    fi__shape shape = fi__make_shape(g->job, sizes.count, sizes.items);
    shape = fi__broadcast_shapes(g->job, &call->in[0]->shape, &shape);
    return fi__broadcast(g, call->in[0], &shape);
}

static fi__value fi__import_tile(fi__graph *g, const fi__onnx_call *call) {
    fi__sizes repeats = fi__known_sizes(call, 1, "repeats");
    fi__require_entries(call, "repeats", repeats.count, fi__rank(call->in[0]));
    return fi__repeat(g, call->in[0], repeats.items, false);
}

/* ---- Blocks of pixels as channels ---- */

static fi__size fi__block_side(const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__rank(call->in[0]) == 4, "its input is %s, not of rank 4",
                fi__dims_text(call, call->in[0]));
    return fi__fixed(fi__int_attribute(call, "blocksize", 1));
}

/* Splits `x` into six axes, reorders them, and merges them into four. */
static fi__value fi__shuffle_blocks(fi__graph *g, fi__value x, const fi__size *split,
                                    const int *order, const fi__size *merged) {
    return fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, x, 6, split), order), 4, merged);
}

static fi__value fi__import_depth_to_space(fi__graph *g, const fi__onnx_call *call) {
    static const int from_crd[] = {0, 1, 4, 2, 5, 3}, from_dcr[] = {0, 3, 4, 1, 5, 2};
    fi__value x = call->in[0];
    fi__size side = fi__block_side(call), area = fi__checked_product(call, side, side);
    FI__REQUIRE(call, fi__guard_multiple(fi__dim(x, 1), area),
                "%lld channels do not fill blocks of %lld", (long long)fi__dim(x, 1).value,
                (long long)area.value);
    fi__size n = fi__dim(x, 0), c = fi__size_div(fi__dim(x, 1), area), h = fi__dim(x, 2),
             w = fi__dim(x, 3);
    fi__size crd[] = {n, c, side, side, h, w}, dcr[] = {n, side, side, c, h, w};
    fi__size merged[] = {n, c, fi__checked_product(call, h, side),
                         fi__checked_product(call, w, side)};
    bool is_crd = fi__attribute_is(call, "mode", "CRD");
    return fi__shuffle_blocks(g, x, is_crd ? crd : dcr, is_crd ? from_crd : from_dcr, merged);
}

static fi__value fi__import_space_to_depth(fi__graph *g, const fi__onnx_call *call) {
    static const int to_crd[] = {0, 1, 3, 5, 2, 4}, to_dcr[] = {0, 3, 5, 1, 2, 4};
    fi__value x = call->in[0];
    fi__size side = fi__block_side(call), area = fi__checked_product(call, side, side);
    FI__REQUIRE(call,
                fi__guard_multiple(fi__dim(x, 2), side) && fi__guard_multiple(fi__dim(x, 3), side),
                "%s does not divide into blocks of side %lld", fi__dims_text(call, x),
                (long long)side.value);
    fi__size n = fi__dim(x, 0), c = fi__dim(x, 1);
    fi__size h = fi__size_div(fi__dim(x, 2), side), w = fi__size_div(fi__dim(x, 3), side);
    fi__size split[] = {n, c, h, side, w, side},
             merged[] = {n, fi__checked_product(call, c, area), h, w};
    return fi__shuffle_blocks(g, x, split, fi__attribute_is(call, "mode", "CRD") ? to_crd : to_dcr,
                              merged);
}

#define FI__BLOCK_ATTRIBUTES "!blocksize:size mode=DCR|CRD"

static const fi__operator fi__shape_rows[] = {
    {"Identity", fi__import_identity, 0, 1, 1, 1, 1, 0, ""},
    /* ONNX Runtime leaves these in the models that it saves. */
    {"MemcpyFromHost", fi__import_identity, 0, 1, 1, 1, 1, 0, ""},
    {"MemcpyToHost", fi__import_identity, 0, 1, 1, 1, 1, 0, ""},
    {"Reshape", fi__import_reshape, 0, 1, 1, 2, 1, FI__KNOWN(1),
     "!shape:ints consumed_inputs:ints"},
    {"Reshape", fi__import_reshape, 0, 5, 2, 2, 1, FI__KNOWN(1), "allowzero:int"},
    {"Flatten", fi__import_flatten, 0, 1, 1, 1, 1, 0, "axis:int"},
    {"Squeeze", fi__import_squeeze, 0, 1, 1, 2, 1, FI__KNOWN(1), "axes:ints"},
    {"Unsqueeze", fi__import_unsqueeze, 0, 1, 1, 2, 1, FI__KNOWN(1), "axes:ints"},
    {"Transpose", fi__import_transpose, 0, 1, 1, 1, 1, 0, "perm:ints"},
    {"Expand", fi__import_expand, 0, 8, 2, 2, 1, FI__KNOWN(1), ""},
    {"Tile", fi__import_tile, 0, 6, 2, 2, 1, FI__KNOWN(1), ""},
    {"DepthToSpace", fi__import_depth_to_space, 0, 1, 1, 1, 1, 0, FI__BLOCK_ATTRIBUTES},
    {"SpaceToDepth", fi__import_space_to_depth, 0, 1, 1, 1, 1, 0, FI__BLOCK_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__shape_operators, fi__shape_rows)
