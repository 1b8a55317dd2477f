/* Lets attention store its result as the 8-bit levels that a map would next make of it. */
#include "passes/quantization.h"

static fi__value fi__before_reshapes(const fi__schedule *s, fi__value x) {
    while (x->primitive == FI__RESHAPE && s->uses[x->inputs[0]->id] == 1) x = x->inputs[0];
    return x;
}

static bool fi__has_known_parameters(fi__value quantize) {
    for (int i = FI__SCALE; i < quantize->input_count; i++)
        if (!fi__is_uniform(quantize->inputs[i], NULL)) return false;
    return true;
}

/* The attention whose result is all that the group reads, and only quantizes; or NULL. */
static fi__value fi__quantized_attention(const fi__schedule *s, const fi__group *group) {
    fi__value stored = group->stores.items[0], quantize = fi__before_reshapes(s, stored);
    const fi__placement *placement = &s->placements[stored->id];
    if (group->anchor || group->stores.count > 1 || placement->parent ||
        placement->inner != fi__rank(stored) - 1 || !fi__is_map(quantize, FI__QUANTIZE) ||
        !quantize->is_rough || !fi__has_known_parameters(quantize) ||
        !(fi__is_byte_integer(stored->type) || fi__is_fp8_operand(stored->type)))
        return NULL;
    fi__value operand = quantize->inputs[0], x = fi__before_reshapes(s, operand);
    bool is_private = s->uses[operand->id] == 1 && x->primitive == FI__ATTENTION;
    return is_private && !fi__is_decoding(x) && !x->as.attention.is_weights &&
                   fi__surely_multiple(fi__dim(x->inputs[FI__VALUES], 2),
                                       fi__fixed(fi__channel_alignment(stored->type)))
               ? x
               : NULL;
}

void fi__quantize_attention_results(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__group **producers = FI__NEW(job, fi__group *, s->graph->nodes.count);
    FI__EACH (fi__group, group, s->groups) {
        if (group->anchor) producers[group->anchor->id] = group;
        fi__value attention = fi__quantized_attention(s, group);
        fi__group *producer = attention ? producers[attention->id] : NULL;
        if (!producer) continue;
        producer->stores.items[0] = group->stores.items[0];
        producer->origin = fi__join_origins(job, producer->origin, group->origin);
        producer->boundary = group->boundary;
        attention->is_stored = false;
        group->stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}
