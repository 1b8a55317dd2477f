/* Where a segment's states lie. One that grows has room along its sequence axis, so a
   concatenation that extends it, or an update of a slice, is a store of the new rows alone. */
#include "passes/passes.h"

enum { FI__LEAST_CAPACITY = 512 };

/* A power of two, so that growing copies each row twice at most, and strides are plain numbers. */
static int64_t fi__capacity_for(fi__value x, int axis, int spare) {
    int64_t capacity = FI__LEAST_CAPACITY;
    if (axis < 0 || axis >= fi__rank(x)) return 0;
    while (fi__guard_above(fi__dim(x, axis), capacity - spare)) capacity *= 2;
    return capacity;
}

/* Whether `pad` only lengthens its input along `axis`, by `most` or less. */
static bool fi__lengthens(fi__value pad, int axis, fi__size most) {
    fi__value x = pad->inputs[0];
    for (int i = 0; i < fi__rank(pad); i++)
        if (!fi__surely_is(pad->as.before[i], 0) ||
            (i != axis && !fi__surely_equal(fi__dim(pad, i), fi__dim(x, i))))
            return false;
    return fi__guard_at_most(fi__size_sub(fi__dim(pad, axis), fi__dim(x, axis)), most);
}

static bool fi__can_write_in_place(const fi__schedule *s, int state, fi__value next) {
    fi__value input = s->state_inputs[state];
    int axis = s->script->states[state].sequence;
    if (next->primitive == FI__CONCAT) return next->as.axis == axis && next->inputs[0] == input;
    /* An update overwrites what any other reader would need. */
    if (next->primitive != FI__UPDATE_SLICE || !input || s->uses[input->id] > 1) return false;
    fi__value target = next->inputs[FI__TARGET];
    return target == input ||
           (target->primitive == FI__PAD && target->inputs[0] == input &&
            s->uses[target->id] == 1 && next->as.update.axis == axis &&
            fi__lengthens(target, axis, fi__dim(next->inputs[FI__UPDATE], axis)));
}

static void fi__place_next_state(fi__schedule *s, int state, const fi__output *output) {
    fi__state_use *use = &s->states[state];
    fi__value next = output->value;
    fi__placement *placement = &s->placements[next->id];
    int axis = s->script->states[state].sequence;
    bool is_own = placement->slot == output->slot;
    if (fi__keeps_state(s->script, state, next)) return;
    /* A prompt leaves room for the first step, which would otherwise copy all of it. */
    fi__value input = s->state_inputs[state];
    use->next_capacity = fi__capacity_for(next, axis, !input || fi__is_empty(input));
    use->change = is_own && fi__can_write_in_place(s, state, next) ? FI__EXTENDED : FI__REPLACED;
    if (use->change == FI__EXTENDED) {
        use->capacity = use->next_capacity;
        placement->slot = fi__state_slot(s->script, state);
        placement->is_joined = true;
    } else if (is_own && use->next_capacity && fi__stands_alone(next)) {
        placement->slot = -1; /* its kernels write dense tensors */
    }
}

void fi__place_states(fi__schedule *s) {
    const fi__script *script = s->script;
    s->states = FI__NEW(s->graph->job, fi__state_use, script->state_count);
    s->state_inputs = FI__NEW(s->graph->job, fi__value, script->state_count);
    FI__EACH (fi__value, each, s->graph->nodes) {
        fi__value node = *each;
        int state = node->primitive == FI__INPUT ? fi__state_in(script, node->as.slot) : -1;
        if (state >= 0 && s->uses[node->id]) s->state_inputs[state] = node;
    }
    FI__EACH (fi__output, output, s->graph->outputs) {
        int state = fi__next_state_in(script, output->slot);
        if (state >= 0) fi__place_next_state(s, state, output);
    }
    for (int i = 0; i < script->state_count; i++)
        if (s->state_inputs[i] && s->states[i].change != FI__EXTENDED)
            s->states[i].capacity =
                fi__capacity_for(s->state_inputs[i], script->states[i].sequence, 0);
}
