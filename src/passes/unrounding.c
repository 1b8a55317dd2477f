/* Finds the floats under levels that span their whole range: dynamic ones, and those of a
   concatenation of other levels. Nothing saturates, so what takes the floats only rounds less. */
#include "passes/quantization.h"

#include "import/operators/quantization.h"

/* A zero point is a whole number in any type. */
static bool fi__restates(fi__value parameter, fi__value source, bool is_whole) {
    if (!parameter || !fi__is_single(parameter)) return false;
    for (int moves = 0; moves < FI__MOST_MOVES; moves++) {
        parameter = fi__view_base(parameter);
        if (parameter == fi__view_base(source)) return true;
        if (!fi__is_float_cast(parameter) &&
            !(is_whole && fi__is_map(parameter, FI__CAST) && parameter->type != FI_BOOL &&
              parameter->type != FI_I8))
            break;
        parameter = parameter->inputs[0];
    }
    return false;
}

static bool fi__are_dynamic(fi__graph *g, const fi__levels *levels, fi__value quantize) {
    if (!levels->scale || levels->scale->is_constant) return false;
    fi__dynamic_levels dynamic = fi__dynamic_levels_of(g, quantize->inputs[0]);
    return dynamic.levels == quantize && fi__restates(levels->scale, dynamic.scale, false) &&
           fi__restates(levels->zero, dynamic.zero, true);
}

/* Of a QUANTIZE to `type`, or a DEQUANTIZE from it. False unless it is known. */
static bool fi__range_of_levels(fi__value map, fi_type type, fi__level_range *range) {
    fi__value zero_point = fi__parameter_of(map, FI__ZERO_POINT);
    fi__number scale, zero = {0};
    if (map->input_count <= FI__SCALE || !fi__is_uniform(map->inputs[FI__SCALE], &scale) ||
        !(scale.real > 0) || (zero_point && !fi__is_uniform(zero_point, &zero)))
        return false;
    range->lowest = (fi__grid_of(type)->lowest - zero.real) * scale.real;
    range->highest = (fi__grid_of(type)->highest - zero.real) * scale.real;
    range->step = scale.real;
    return true;
}

static bool fi__range_of_decoded(fi__value x, fi__level_range *range) {
    return fi__decodes_levels(x) && fi__range_of_levels(x, x->inputs[0]->type, range);
}

/* Quantizers round a zero point, which moves a range by up to half a step. */
static bool fi__spans(const fi__level_range *whole, const fi__level_range *part) {
    return part->lowest >= whole->lowest - whole->step &&
           part->highest <= whole->highest + whole->step;
}

bool fi__range_of_round_trip(fi__value round_trip, fi__level_range *range) {
    return fi__range_of_levels(round_trip, round_trip->inputs[0]->type, range);
}

static bool fi__span_their_pieces(const fi__levels *levels, fi__value quantize) {
    fi__value concat = quantize->inputs[0];
    fi__level_range whole, own;
    if (concat->primitive != FI__CONCAT || !fi__is_byte_integer(quantize->type) ||
        !fi__range_of_levels(quantize, quantize->type, &whole) ||
        !fi__are_same_parameter(levels->scale, quantize->inputs[FI__SCALE]) ||
        !fi__are_same_parameter(levels->zero, fi__parameter_of(quantize, FI__ZERO_POINT)))
        return false;
    for (int i = 0; i < concat->input_count; i++)
        if (!fi__range_of_decoded(concat->inputs[i], &own) || !fi__spans(&whole, &own))
            return false;
    return true;
}

static fi__value fi__floats_under(fi__graph *g, const fi__levels *levels, fi__value stored,
                                  const fi__origin **origin, int moves) {
    if (moves > FI__MOST_MOVES) return NULL;
    *origin = fi__join_origins(g->job, *origin, stored->origin);
    if (fi__is_map(stored, FI__QUANTIZE) && stored->inputs[0]->type == FI_F32) {
        bool span_it = fi__are_dynamic(g, levels, stored) || fi__span_their_pieces(levels, stored);
        return span_it ? stored->inputs[0] : NULL;
    }
    if (!fi__has_trait(stored, FI__INDEXES)) return NULL;
    fi__value x = fi__floats_under(g, levels, stored->inputs[0], origin, moves + 1);
    if (!x || fi__is_view(stored)) return x ? fi__same_view_of(g, stored, x) : NULL;
    fi__value inputs[] = {x, fi__scalar(g, FI_F32, 0)};
    bool pads_with_zeros = levels->zero ? fi__restates(stored->inputs[1], levels->zero, true)
                                        : fi__is_filled_with(stored->inputs[1], 0);
    return pads_with_zeros ? fi__retyped_clone(g, stored, inputs, FI_F32) : NULL;
}

fi__value fi__before_rounding(fi__graph *g, const fi__levels *levels, const fi__origin **origin) {
    const fi__origin *with_rounding = *origin;
    if (levels->stored->is_constant) return NULL;
    fi__value x = fi__floats_under(g, levels, levels->stored, &with_rounding, 0);
    if (x) *origin = with_rounding;
    return x;
}
