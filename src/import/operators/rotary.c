#include "import/operators/rotary.h"

#include "import/operators/transformers.h"

/* ---- The rotation ---- */

int64_t fi__rotated_width(const fi__onnx_call *call, int table) {
    FI__REQUIRE(call, fi__rank(call->in[table]) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[table], fi__dims_text(call, call->in[table]));
    return 2 * fi__pin(fi__dim(call->in[table], 1));
}

fi__value fi__listed_positions(fi__graph *g, const fi__onnx_call *call, int input) {
    FI__REQUIRE(call, fi__rank(call->in[input]) == 2,
                "its positions and its tables must be matrices");
    return fi__with_unit_axis(g, fi__integer_input(g, call, input), 2);
}

fi__value fi__positions_from_first(fi__graph *g, const fi__onnx_call *call, int input,
                                   fi__size count) {
    fi__value all = fi__along(g, fi__integer_input(g, call, input), 0, 3);
    FI__REQUIRE(call, !fi__is_empty(all), "input \"%s\" is empty", call->node->inputs[input]);
    fi__step_start start = {fi__fixed(0), fi__fixed_slice(g, all, 0, 0, 1)};
    return fi__step_positions(g, start, count, 1, 3);
}

/* The cosines or the sines, as [batch or 1, position, pair]. */
static fi__value fi__rotation_table(fi__graph *g, const fi__onnx_call *call, int input,
                                    const fi__rope *r, fi__size positions) {
    fi__value table = call->in[input];
    if (r->positions) {
        FI__REQUIRE(call, fi__rank(table) == 2, "its positions and its tables must be matrices");
        fi__value rows = fi__unsigned_index(g, r->positions);
        table = fi__gather(g, fi__with_rank(g, table, 3), rows, 1);
    }
    fi__size expected[] = {fi__is_unit(table, 0) ? fi__fixed(1) : fi__dim(call->in[0], 0),
                           positions, fi__fixed(r->width / 2)};
    fi__require_sizes(call, input, table, 3, expected);
    return fi__widened(g, table);
}

static fi__value fi__rotate_pairs(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  const fi__rope *r, int position_axis) {
    int member_axis = r->interleaves ? 4 : 3, pair_axis = 7 - member_axis;
    fi__size one = fi__fixed(1), two = fi__fixed(2), spread[] = {one, one, one, one, one};
    fi__size split[] = {fi__dim(x, 0), fi__dim(x, 1), fi__dim(x, 2), two, two};
    split[pair_axis] = spread[pair_axis] = fi__fixed(r->width / 2);
    spread[position_axis] = fi__dim(x, position_axis);
    fi__value own = fi__widened(g, fi__reshape_to(g, x, 5, split)), tables[2];
    for (int i = 0; i < 2; i++) {
        fi__value table = fi__rotation_table(g, call, r->tables + i, r, spread[position_axis]);
        spread[0] = fi__dim(table, 0);
        tables[i] = fi__reshape_to(g, table, 5, spread);
    }
    fi__value signs =
        fi__plus(g, fi__times(g, fi__iota_along(g, own->type, two, member_axis, 5), 2), -1);
    fi__value turned = fi__mul(g, fi__slice(g, own, member_axis, one, two, -1), signs);
    fi__value y = fi__add(g, fi__mul(g, own, tables[0]), fi__mul(g, turned, tables[1]));
    /* With the cast last, attention reads a result that is also an output with no copy. */
    return fi__cast(g, fi__reshape(g, y, &x->shape), x->type);
}

fi__value fi__rotate(fi__graph *g, const fi__onnx_call *call, fi__value x, int position_axis,
                     const fi__rope *rotation) {
    int64_t width = fi__pin(fi__dim(x, 3)), rotated = rotation->width;
    FI__REQUIRE(call, rotated >= 0 && rotated <= width && rotated % 2 == 0,
                "cannot rotate %lld of %lld elements in pairs", (long long)rotated,
                (long long)width);
    const fi__value pieces[] = {
        fi__rotate_pairs(g, call, fi__fixed_slice(g, x, 3, 0, rotated), rotation, position_axis),
        fi__fixed_slice(g, x, 3, rotated, width - rotated)};
    return fi__concat(g, pieces, 2, 3);
}

/* ---- The operators ---- */

/* Rotates `x`, the first input by heads, as the attributes say. */
static fi__value fi__embed_positions(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                     int tables, fi__value positions) {
    int64_t width = fi__int_attribute(call, "rotary_embedding_dim", 0);
    fi__rope rotation = {tables, positions, width ? width : fi__pin(fi__dim(x, 3)),
                         fi__int_attribute(call, "interleaved", 0) != 0};
    if (fi__rank(call->in[0]) == 4) return fi__rotate(g, call, x, 2, &rotation);
    fi__value y = fi__rotate(g, call, fi__swap_axes(g, x, 1, 2), 1, &rotation);
    return fi__reshape(g, y, &call->in[0]->shape);
}

static fi__value fi__import_rotary_embedding(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__input_by_heads(g, call, 0, "num_heads");
    return fi__embed_positions(g, call, x, 1,
                               call->in[3] ? fi__listed_positions(g, call, 3) : NULL);
}

/* ONNX Runtime's take their inputs in another order. */
enum { FI__ROTARY_IDS = 1, FI__ROTARY_TABLES };

/* The first input by heads. Unless they are counted, they are as wide as the tables turn. */
static fi__value fi__contrib_rotary_input(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double scale = fi__float_attribute(call, "scale", 1);
    if (scale != 1) fi__fail(g->job, FI_ERROR_UNSUPPORTED, "\"scale\" is %g, and not 1", scale);
    if (fi__rank(x) != 3 || fi__int_attribute(call, "num_heads", 0) ||
        fi__int_attribute(call, "rotary_embedding_dim", 0))
        return fi__input_by_heads(g, call, 0, "num_heads");
    fi__size heads = fi__size_over(fi__dim(x, 2), fi__rotated_width(call, FI__ROTARY_TABLES));
    return fi__as_heads(g, call, 0, x, "its width over the tables'", heads);
}

static fi__value fi__import_contrib_rotary_embedding(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__contrib_rotary_input(g, call), ids = call->in[FI__ROTARY_IDS];
    ids = fi__rank(ids) < 2 && fi__is_single(ids)
              ? fi__positions_from_first(g, call, FI__ROTARY_IDS, fi__dim(x, 2))
              : fi__listed_positions(g, call, FI__ROTARY_IDS);
    return fi__embed_positions(g, call, x, FI__ROTARY_TABLES, ids);
}

/* Whether each pair turns by a token's time (0), row (1) or column (2), as [1, 1, pair]. */
static fi__value fi__mrope_coordinates(fi__graph *g, const fi__onnx_call *call, int64_t pairs) {
    fi__integers sections = fi__ints_attribute(call, "mrope_section");
    fi__require_entries(call, "mrope_section", sections.count, 3);
    const int64_t *size = sections.items;
    FI__REQUIRE(call, size[0] + size[1] + size[2] == pairs,
                "\"mrope_section\" does not add up to the %lld pairs", (long long)pairs);
    fi__value pair = fi__iota_along(g, FI_I64, fi__fixed(pairs), 2, 3);
    fi__value coordinates = fi__scalar(g, FI_I64, 0);
    for (int i = 1; i < 3; i++) {
        fi__value takes = fi__is_above(g, pair, (double)(pairs - size[2] - (i == 1) * size[1] - 1));
        if (fi__int_attribute(call, "mrope_layout", 0))
            takes = fi__binary(g, FI__AND, fi__is_below(g, pair, 3 * (double)size[i]),
                               fi__is_equal(g, fi__with_scalar(g, FI__REM, pair, 3), i));
        coordinates = fi__masked_fill(g, coordinates, takes, i);
    }
    return coordinates;
}

/* Multimodal RoPE, whose positions are [3, batch, position]. */
static fi__value fi__import_mrope(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__contrib_rotary_input(g, call);
    fi__value ids = fi__integer_input(g, call, FI__ROTARY_IDS);
    fi__size dims[] = {fi__fixed(3), fi__dim(x, 0), fi__dim(x, 2)};
    fi__require_sizes(call, FI__ROTARY_IDS, ids, 3, dims);
    const int coordinates_last[] = {1, 2, 0};
    int64_t pairs = fi__rotated_width(call, FI__ROTARY_TABLES) / 2;
    ids = fi__transpose(g, ids, coordinates_last);
    ids = fi__gather(g, ids, fi__mrope_coordinates(g, call, pairs), 2);
    return fi__embed_positions(g, call, x, FI__ROTARY_TABLES, ids);
}

#define FI__ROTARY_ATTRIBUTES "interleaved=0|1 num_heads:int rotary_embedding_dim:int"

static const fi__operator fi__rotary_rows[] = {
    {"RotaryEmbedding", fi__import_rotary_embedding, 0, 23, 3, 4, 1, 0, FI__ROTARY_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__rotary_operators, fi__rotary_rows)

static const fi__operator fi__contrib_rotary_rows[] = {
    {"RotaryEmbedding", fi__import_contrib_rotary_embedding, 0, 1, 4, 4, 1, 0,
     FI__ROTARY_ATTRIBUTES " is_packed_batching=0 scale:float"},
    {"MRotaryEmbedding", fi__import_mrope, 0, 1, 4, 4, 1, 0,
     FI__ROTARY_ATTRIBUTES " is_packed_batching=0 scale:float !mrope_section:margins "
                           "mrope_layout=0|1"},
};
FI__DEFINE_FAMILY(fi__contrib_rotary_operators, fi__contrib_rotary_rows)
