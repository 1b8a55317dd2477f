/* Finds the floats under dynamically quantized levels. Those span their tensor's whole range, so
   nothing saturates, and a product that takes the floats only rounds less. */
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

static fi__value fi__floats_under(fi__graph *g, const fi__levels *levels, fi__value stored,
                                  const fi__origin **origin, int moves) {
    if (moves > FI__MOST_MOVES) return NULL;
    *origin = fi__join_origins(g->job, *origin, stored->origin);
    if (fi__is_map(stored, FI__QUANTIZE) && stored->inputs[0]->type == FI_F32) {
        fi__dynamic_levels dynamic = fi__dynamic_levels_of(g, stored->inputs[0]);
        bool is_dynamic = dynamic.levels == stored &&
                          fi__restates(levels->scale, dynamic.scale, false) &&
                          fi__restates(levels->zero, dynamic.zero, true);
        return is_dynamic ? stored->inputs[0] : NULL;
    }
    if (!fi__has_trait(stored, FI__INDEXES)) return NULL;
    fi__value x = fi__floats_under(g, levels, stored->inputs[0], origin, moves + 1);
    if (!x || fi__is_view(stored)) return x ? fi__same_view_of(g, stored, x) : NULL;
    fi__value inputs[] = {x, fi__scalar(g, FI_F32, 0)};
    bool pads_with_zeros = fi__restates(stored->inputs[1], levels->zero, true);
    return pads_with_zeros ? fi__retyped_clone(g, stored, inputs, FI_F32) : NULL;
}

fi__value fi__before_dynamic_rounding(fi__graph *g, const fi__levels *levels,
                                      const fi__origin **origin) {
    const fi__origin *with_rounding = *origin;
    if (!levels->scale || levels->scale->is_constant) return NULL;
    fi__value x = fi__floats_under(g, levels, levels->stored, &with_rounding, 0);
    if (x) *origin = with_rounding;
    return x;
}
