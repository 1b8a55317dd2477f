/* If and the loops. The importer follows the branch that is taken, and goes round a loop as a run
   would, which unrolls it. Once a loop proves long, has to wait for values or has a length that
   varies, the host drives it: its counter and states become data, and the same few segments serve
   all its iterations. */
#include "import/importer.h"

#include "reference/reference.h"

enum {
    FI__MOST_UNROLLED_ITERATIONS = 64, /* of one loop */
    FI__MOST_UNROLLED_STEPS = 1 << 14, /* of all loops in one segment */
    /* A driven loop with a short body runs a batch of iterations in each segment. */
    FI__MOST_BATCHED_ITERATIONS = 32,
    FI__MOST_BATCHED_STEPS = 1024
};

static fi__value fi__one_of(const fi__onnx_call *call, int name, fi_type type, const char *role) {
    fi__value x = fi__look_up_as(call->importer, name, FI__TENSOR).value;
    FI__REQUIRE(call, fi__is_single(x) && x->type == type, "its %s is %s %s, not one %s", role,
                fi__shape_text(call->job, &x->shape), fi_type_name(x->type), fi_type_name(type));
    return x;
}

/* Of a condition that has been learnt. One that follows from sizes becomes a guard. */
static bool fi__is_false(fi__importer *im, int name) {
    return fi__guard_is(fi__learnt_size(im, name), 0);
}

static fi__value fi__int64_value(fi__graph *g, int64_t integer) {
    return fi__number_value(g, FI_I64, fi__integer(integer));
}

static void fi__forget(fi__importer *im, int name) {
    fi__binding unset = FI__ZERO;
    fi__define(im, name, unset);
}

static fi__loop_progress *fi__progress_of(fi__importer *im, const fi__onnx_loop *loop) {
    return FI__TOUCH(im->job, fi__loop_progress, im->loops, loop->test);
}

/* ---- If ---- */

static fi__value fi__import_if(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    (void)g;
    fi__one_of(call, step->inputs[0], FI_BOOL, "condition");
    if (fi__learn(im, step->inputs[0]) && fi__is_false(im, step->inputs[0]))
        im->next_position = step->otherwise;
    return NULL;
}

static fi__value fi__end_branch(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    (void)g;
    for (int i = 0; i < step->input_count; i++)
        fi__define(im, im->script->steps[step->last].outputs[i], fi__look_up(im, step->inputs[i]));
    im->next_position = step->last + 1;
    return NULL;
}

/* ---- Starting a loop ---- */

static int64_t fi__entry_of(const int64_t *list, int i) { return list ? list[i] : 0; }

static int fi__scanned_axis(const fi__onnx_call *call, int source, fi__value x) {
    return fi__resolve_axis(call, fi__entry_of(fi__current_step(call)->loop->source_axes, source),
                            fi__rank(x));
}

/* The common length of the sources. Of a SequenceMap's, tensors are passed whole, and have none. */
static fi__binding fi__length_of_sources(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    const int *sources = step->inputs + step->loop->first_initial + step->loop->state_count;
    fi__size common = fi__fixed(0);
    for (int i = 0; i < step->loop->source_count; i++) {
        if (step->loop->is_map && i && fi__look_up(im, sources[i]).kind == FI__TENSOR) continue;
        fi__binding source =
            fi__look_up_as(im, sources[i], step->loop->is_map ? FI__SEQUENCE : FI__TENSOR);
        fi__size length = source.value
                              ? fi__dim(source.value, fi__scanned_axis(call, i, source.value))
                              : fi__sequence_length(source.sequence);
        FI__REQUIRE(call, !i || fi__guard_equal(length, common),
                    "its inputs have lengths of %lld and %lld", (long long)common.value,
                    (long long)length.value);
        common = length;
    }
    return fi__of_tensor(fi__size_value(g, FI_I64, common));
}

/* Loop's two optional inputs. */
static fi__binding fi__loop_input(fi__graph *g, const fi__onnx_call *call, int input, fi_type type,
                                  const char *role) {
    const fi__step *step = fi__current_step(call);
    if (!step->loop->is_counted || input >= step->input_count || step->inputs[input] == FI__OMITTED)
        return fi__of_tensor(fi__number_value(g, type, fi__reduce_identity(FI__MIN, type)));
    fi__one_of(call, step->inputs[input], type, role);
    fi__learn(call->importer, step->inputs[input]);
    return fi__look_up(call->importer, step->inputs[input]);
}

static fi__value fi__import_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    const fi__onnx_loop *loop = step->loop;
    fi__sequence empty = FI__ZERO;
    fi__binding limit = fi__loop_input(g, call, 0, FI_I64, "trip count");
    fi__binding condition = fi__loop_input(g, call, 1, FI_BOOL, "condition");
    for (int i = 0; loop->is_map && i < step->input_count; i++)
        if (!call->in[i]) fi__learn(im, step->inputs[i]);
    if (im->is_waiting) return NULL;
    fi__define(im, loop->limit, loop->is_counted ? limit : fi__length_of_sources(g, call));
    fi__define(im, loop->counter, fi__of_tensor(fi__int64_value(g, 0)));
    fi__define(im, loop->condition, fi__of_tensor(condition.value));
    for (int i = 0; i < loop->state_count + loop->collected_count; i++)
        fi__define(im, loop->first_state + i,
                   i < loop->state_count ? fi__look_up(im, step->inputs[loop->first_initial + i])
                                         : fi__of_sequence(empty));
    memset(fi__progress_of(im, loop), 0, sizeof(fi__loop_progress));
    return NULL;
}

/* ---- Between iterations ---- */

/* Whether the body hands a state on as it is. Converters pass weights and limits that way. */
static bool fi__is_invariant(const fi__script *script, const fi__onnx_loop *loop, int state) {
    if (state >= loop->state_count) return false;
    int given = script->steps[loop->test + 1].outputs[2 * loop->is_counted + state];
    int name = script->steps[loop->leave - 1].inputs[loop->is_counted + state];
    while (name != given && script->names->all[name].producer > loop->test) {
        const fi__step *step = &script->steps[script->names->all[name].producer];
        if (step->custom || !fi__equal_strings(step->node->op_type, "Identity")) break;
        name = step->inputs[0];
    }
    return name == given;
}

/* Ends the segment with a checkpoint that later iterations can share. */
static void fi__hand_loop_to_host(fi__importer *im, const fi__onnx_loop *loop) {
    for (int i = 0; i < loop->state_count + loop->collected_count; i++)
        fi__binding_of(im, loop->first_state + i)->becomes_data =
            !fi__is_invariant(im->script, loop, i);
    fi__binding_of(im, loop->counter)->becomes_data = im->is_waiting = true;
}

/* Whether it will look the same in every iteration, wherever the segment ends. */
static bool fi__is_settled(const fi__binding *state) {
    if (state->value) return !state->value->is_constant || fi__is_empty(state->value);
    int append_buffer = fi__last_append_buffer(state->sequence);
    return !state->sequence.has_grown ||
           (append_buffer >= 0 && append_buffer == state->sequence.count - 2);
}

static bool fi__guard_loop(fi__importer *im, const fi__onnx_loop *loop, fi__value condition) {
    fi__progress_of(im, loop)->is_guarded = true;
    return fi__guard_condition(im, condition);
}

/* Whether the limit allows `count` more iterations. */
static bool fi__is_within_limit(fi__importer *im, const fi__onnx_loop *loop, int count) {
    fi__value counter = fi__binding_of(im, loop->counter)->value;
    fi__size end = fi__size_plus(fi__learnt_size(im, loop->limit), 1 - count);
    if (counter->is_constant) return fi__guard_less(fi__learnt_size(im, loop->counter), end);
    return fi__guard_loop(im, loop, fi__is_below_size(im->g, counter, end));
}

/* Unrolling would tie the plan to one length of a loop that ends where sizes say. */
static bool fi__may_unroll(fi__importer *im, const fi__onnx_loop *loop) {
    int begun = fi__progress_of(im, loop)->begun;
    fi__value condition = fi__binding_of(im, loop->condition)->value;
    return fi__surely_is(fi__learnt_size(im, loop->counter), begun) &&
           fi__is_fixed(fi__learnt_size(im, loop->limit)) && !condition->is_symbolic &&
           begun < FI__MOST_UNROLLED_ITERATIONS && im->looped_steps < FI__MOST_UNROLLED_STEPS;
}

static bool fi__has_settled_states(fi__importer *im, const fi__onnx_loop *loop) {
    for (int i = 0; i < loop->state_count + loop->collected_count; i++)
        if (!fi__is_settled(fi__binding_of(im, loop->first_state + i)) &&
            !fi__is_invariant(im->script, loop, i))
            return false;
    return true;
}

static bool fi__has_room_for_iteration(fi__importer *im, const fi__onnx_loop *loop) {
    int begun = fi__progress_of(im, loop)->begun;
    if (im->looped_steps == 1) return true; /* the segment begins here */
    if (fi__binding_of(im, loop->counter)->value->is_constant) return fi__may_unroll(im, loop);
    if (!begun) return fi__has_settled_states(im, loop);
    if (begun == FI__MOST_BATCHED_ITERATIONS || im->looped_steps >= FI__MOST_BATCHED_STEPS)
        return false;
    /* Batches of 1, 2, 4, 8... iterations make up any length, with few plans. */
    bool doubles = begun > 1 && !(begun & (begun - 1));
    return !doubles || fi__is_fixed(fi__learnt_size(im, loop->limit)) ||
           fi__is_within_limit(im, loop, begun);
}

/* If the condition must be read back, the importer is left waiting. */
static bool fi__goes_on(fi__importer *im, const fi__onnx_loop *loop) {
    fi__value condition = fi__binding_of(im, loop->condition)->value;
    if (condition->is_constant && fi__learn(im, loop->condition) &&
        fi__is_false(im, loop->condition))
        return false;
    if (!fi__is_within_limit(im, loop, 1)) return false;
    if (condition->is_constant) return true;
    if (im->run && fi__host_can_compute(im, condition)) return fi__guard_loop(im, loop, condition);
    return fi__learn(im, loop->condition);
}

/* A segment ends with the loop that it guards. Segments from one checkpoint then differ only in
   their number of guards, and what follows the loop is planned once. */
static fi__value fi__test_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__onnx_loop *loop = fi__current_step(call)->loop;
    fi__loop_progress *progress = fi__progress_of(im, loop);
    bool goes_on = fi__goes_on(im, loop);
    if (progress->is_guarded && !im->is_waiting)
        fi__define(im, loop->condition, fi__of_tensor(fi__scalar(g, FI_BOOL, goes_on)));
    if (goes_on && fi__has_room_for_iteration(im, loop)) progress->begun++;
    else if (goes_on || progress->is_guarded || im->is_waiting) fi__hand_loop_to_host(im, loop);
    else im->next_position = loop->leave;
    return NULL;
}

/* ---- One iteration ---- */

/* Its value is NULL if the importer must wait. */
static fi__binding fi__pick_from_source(fi__graph *g, const fi__onnx_call *call, int i) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    fi__binding source = fi__look_up(im, step->inputs[i]),
                counter = *fi__binding_of(im, step->loop->counter);
    if (step->loop->is_map && source.value) return source;
    if (step->loop->is_map)
        return fi__of_tensor(fi__sequence_element(call, step->inputs[i], step->loop->counter));
    int axis = fi__scanned_axis(call, i, source.value);
    if (fi__entry_of(step->loop->source_directions, i))
        source.value = fi__flipped(g, source.value, axis);
    fi__stack slices = fi__slices_of(source.value, axis);
    return fi__of_tensor(fi__pick_element(g, &slices, counter.value));
}

/* Some bodies declare their counter or their condition as a vector of one. */
static fi__binding fi__as_declared(fi__graph *g, fi__binding scalar,
                                   const onnx_value_info *declared) {
    if (declared->type.rank == 1) scalar.value = fi__along(g, scalar.value, 0, 1);
    return scalar;
}

static fi__value fi__enter_body(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    const fi__onnx_loop *loop = step->loop;
    const int *states = step->outputs + 2 * loop->is_counted;
    for (int i = 0; i < loop->source_count; i++)
        fi__define(im, states[loop->state_count + i], fi__pick_from_source(g, call, i));
    if (im->is_waiting) return NULL;
    if (loop->is_counted) {
        fi__binding goes_on = fi__of_tensor(fi__scalar(g, FI_BOOL, 1));
        fi__define(im, step->outputs[0],
                   fi__as_declared(g, *fi__binding_of(im, loop->counter), &loop->body->inputs[0]));
        fi__define(im, step->outputs[1], fi__as_declared(g, goes_on, &loop->body->inputs[1]));
    }
    /* The body's names then decide how long each lives. */
    for (int i = 0; i < loop->state_count; i++) {
        fi__define(im, states[i], *fi__binding_of(im, loop->first_state + i));
        fi__forget(im, loop->first_state + i);
    }
    return NULL;
}

/* If `x` is another value plus a constant, returns that value and adds the constant to `sum`. */
static fi__value fi__split_increment(fi__value x, uint64_t *sum) {
    bool adds = fi__is_map(x, FI__ADD);
    fi__number number;
    for (int side = !adds; side < 2 && (adds || fi__is_map(x, FI__SUB)); side++) {
        if (!fi__is_uniform(x->inputs[side], &number)) continue;
        *sum += adds ? (uint64_t)number.integer : 0 - (uint64_t)number.integer;
        return x->inputs[1 - side];
    }
    return NULL;
}

fi__value fi__merge_increments(fi__graph *g, fi__value x) {
    uint64_t sum = 0;
    if (x->is_constant || fi__is_float(x->type) || !fi__is_single(x)) return x;
    fi__value inner = fi__split_increment(x, &sum);
    fi__value first = inner ? fi__split_increment(inner, &sum) : NULL;
    if (!first) return x;
    return fi__add(g, first, fi__number_value(g, x->type, fi__integer((int64_t)sum)));
}

static fi__value fi__next_counter(fi__importer *im, int name) {
    fi__value counter = fi__binding_of(im, name)->value;
    if (!counter->is_constant) return fi__merge_increments(im->g, fi__plus(im->g, counter, 1));
    return fi__size_value(im->g, FI_I64, fi__size_plus(fi__learnt_size(im, name), 1));
}

static void fi__collect_output(const fi__onnx_call *call, fi__binding *collection, int name) {
    fi__importer *im = call->importer;
    fi__value element = fi__look_up_as(im, name, FI__TENSOR).value;
    fi__sequence *all = &collection->sequence;
    if (all->count && !fi__current_step(call)->loop->is_map) {
        const fi__shape *shape = &all->items->shape;
        FI__REQUIRE(call, fi__guard_same_shape(shape, &element->shape),
                    "scan output \"%s\" changes from %s to %s", im->script->names->all[name].text,
                    fi__shape_text(call->job, shape), fi__dims_text(call, element));
        element = fi__reshape(im->g, element, shape); /* so that all have the same formulas */
    }
    *all = fi__appended(call->job, *all, element);
}

/* Like ONNX Runtime, it heeds the body's condition even if the Loop was given none. */
static fi__value fi__repeat_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    const fi__onnx_loop *loop = step->loop;
    const int *results = step->inputs + loop->is_counted;
    (void)g;
    if (loop->is_counted) {
        fi__one_of(call, step->inputs[0], FI_BOOL, "body's condition");
        fi__define(im, loop->condition, fi__look_up(im, step->inputs[0]));
    }
    for (int i = 0; i < loop->state_count + loop->collected_count; i++) {
        if (i < loop->state_count)
            fi__define(im, loop->first_state + i, fi__look_up(im, results[i]));
        else fi__collect_output(call, fi__binding_of(im, loop->first_state + i), results[i]);
    }
    fi__define(im, loop->counter, fi__of_tensor(fi__next_counter(im, loop->counter)));
    im->next_position = loop->test;
    im->repeats++;
    return NULL;
}

/* ---- Leaving a loop ---- */

/* With no iteration to go by, the body's declaration gives the type and the sizes that it can. */
static fi__value fi__nothing_collected(fi__graph *g, const fi__onnx_call *call, int i) {
    const fi__onnx_loop *loop = fi__current_step(call)->loop;
    const onnx_type *declared =
        loop->body ? &loop->body->outputs[loop->is_counted + loop->state_count + i].type : NULL;
    if (!declared || !fi__type_from_onnx(declared->element_type))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED,
                 "it ran no iteration, and the type of a scan output is not declared");
    int rank = FI__MAX(declared->rank, 0) + 1;
    int axis = declared->rank < 0
                   ? 0
                   : fi__resolve_axis(call, fi__entry_of(loop->collected_axes, i), rank);
    fi__shape shape = FI__ZERO;
    for (int j = 0; j < rank; j++)
        fi__append_dim(g->job, &shape,
                       fi__fixed(j == axis ? 0 : FI__MAX(declared->dims[j - (j > axis)].value, 0)));
    return fi__constant(g, (fi_type)declared->element_type, &shape, "");
}

static fi__value fi__scan_output(fi__graph *g, const fi__onnx_call *call, int i, fi__sequence all) {
    const fi__onnx_loop *loop = fi__current_step(call)->loop;
    if (!all.count) return fi__nothing_collected(g, call, i);
    int axis =
        fi__resolve_axis(call, fi__entry_of(loop->collected_axes, i), all.items->shape.rank + 1);
    fi__value y = fi__join_elements(g, all.items, all.count, axis, true);
    return fi__entry_of(loop->collected_directions, i) ? fi__flipped(g, y, axis) : y;
}

static fi__value fi__leave_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    const fi__onnx_loop *loop = step->loop;
    for (int i = loop->state_count; i < step->output_count; i++)
        fi__learn(im, loop->first_state + i);
    if (im->is_waiting) return NULL;
    for (int i = 0; i < step->output_count; i++) {
        if (step->outputs[i] == FI__OMITTED) continue;
        fi__binding result = *fi__binding_of(im, loop->first_state + i);
        if (i >= loop->state_count && !loop->is_map)
            result =
                fi__of_tensor(fi__scan_output(g, call, i - loop->state_count, result.sequence));
        fi__define(im, step->outputs[i], result);
    }
    return NULL;
}

/* ---- A Slice that moves with a loop's counter ---- */

static bool fi__is_index_list(fi__value x, int count) {
    return fi__rank(x) == 1 && fi__guard_is(fi__count(x), count) &&
           (x->type == FI_I32 || x->type == FI_I64);
}

/* The axes that a well-formed Slice with computed starts and steps of 1 cuts; else none. */
static fi__ints fi__moving_axes(const fi__onnx_call *call) {
    fi__value x = call->in[0], starts = call->in[1];
    fi__integers listed = fi__known_integers(call, 3, "axes"),
                 steps = fi__known_integers(call, 4, "steps");
    fi__ints axes = fi__resolve_axes(call, listed, fi__rank(x));
    if (!listed.items)
        axes.count = (int)fi__pin(fi__size_min(fi__fixed(axes.count), fi__count(starts)));
    bool moves = !starts->is_constant && fi__is_index_list(starts, axes.count) &&
                 fi__is_index_list(call->in[2], axes.count);
    for (int i = 0; i < steps.count; i++) moves &= steps.items[i] == 1;
    if (!moves) axes.count = 0;
    return axes;
}

static fi__value fi__clamped_bounds(fi__graph *g, fi__value bounds, fi__value sizes) {
    bounds = fi__cast(g, bounds, FI_I64);
    bounds = fi__where(g, fi__is_below(g, bounds, 0), fi__add(g, bounds, sizes), bounds);
    return fi__binary(g, FI__MIN, fi__with_scalar(g, FI__MAX, bounds, 0), sizes);
}

/* Asking where a Slice starts would take a plan for each iteration. This asks only how long it is,
   gathers that much, and leaves the Slice to take all of it. */
static fi__value fi__place_slice(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__current_step(call);
    fi__ints axes = fi__moving_axes(call);
    for (int i = 0; i < 3; i++) fi__define(im, step->outputs[i], fi__look_up(im, step->inputs[i]));
    if (!axes.count) return NULL;
    fi__value x = call->in[0];
    fi__size dims[FI_MAX_RANK];
    for (int i = 0; i < axes.count; i++) dims[i] = fi__dim(x, axes.items[i]);
    fi__shape list = {1, {fi__fixed(axes.count)}};
    fi__value sizes = fi__formula_list(g, FI_I64, &list, dims),
              starts = fi__clamped_bounds(g, call->in[1], sizes);
    fi__binding *lengths = fi__binding_of(im, step->outputs[3]);
    if (!lengths->kind) {
        fi__value spans = fi__sub(g, fi__clamped_bounds(g, call->in[2], sizes), starts);
        fi__define(im, step->outputs[3], fi__of_tensor(fi__with_scalar(g, FI__MAX, spans, 0)));
    }
    if (!fi__learn(im, step->outputs[3])) return NULL;
    const fi__size *counts = fi__evaluate_sizes(g->job, lengths->value);
    for (int i = 0; i < axes.count; i++) {
        fi__value offsets = fi__iota(g, FI_I64, counts[i]);
        fi__value positions = fi__add(g, offsets, fi__fixed_slice(g, starts, 0, i, 1));
        x = fi__slices_at(g, x, positions, axes.items[i]);
    }
    call->out[1] = fi__broadcast(g, fi__int64_value(g, 0), &list);
    call->out[2] = lengths->value;
    fi__forget(im, step->outputs[3]);
    return x;
}

/* ---- The rows ---- */

#define FI__PART_ROW(lower)                                                                        \
    { "", lower, FI__TAKES_ANY_VALUE, 1, 0, FI__VARIADIC, FI__VARIADIC, 0, "" }

const fi__operator *fi__row_of_part(fi__part part) {
    static const fi__operator rows[] = {
        FI__PART_ROW(fi__end_branch),
        FI__PART_ROW(fi__import_loop),
        FI__PART_ROW(fi__test_loop),
        FI__PART_ROW(fi__enter_body),
        FI__PART_ROW(fi__repeat_loop),
        FI__PART_ROW(fi__leave_loop),
        {"", fi__place_slice, 0, 1, 3, 5, 4, FI__KNOWN(3) | FI__KNOWN(4), ""},
    };
    return &rows[part];
}

static const fi__operator fi__control_rows[] = {
    {"If", fi__import_if, 0, 1, 1, 1, FI__VARIADIC, 0, "!then_branch:graph !else_branch:graph"},
    {"Loop", fi__import_loop, FI__TAKES_ANY_VALUE, 1, 0, FI__VARIADIC, FI__VARIADIC, 0,
     "!body:graph"},
    {"Scan", fi__import_loop, 0, 8, 0, FI__VARIADIC, FI__VARIADIC, 0,
     "!body:graph !num_scan_inputs:size directions:ints"},
    {"Scan", fi__import_loop, 0, 9, 1, FI__VARIADIC, FI__VARIADIC, 0,
     "!body:graph !num_scan_inputs:size scan_input_axes:ints scan_input_directions:ints "
     "scan_output_axes:ints scan_output_directions:ints"},
    {"SequenceMap", fi__import_loop, FI__TAKES_ANY_VALUE, 17, 1, FI__VARIADIC, FI__VARIADIC, 0,
     "!body:graph"},
};
FI__DEFINE_FAMILY(fi__control_operators, fi__control_rows)
