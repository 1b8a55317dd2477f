/* RNN, GRU and LSTM. One product gives the input's share of every step. Small layers of the usual
   kind then take all their steps in one kernel; any other is unrolled, a product and a map to a
   step, which suits the tensor cores. */
#include "import/operators/activations.h"

#include "base/text.h"

#include <math.h>

enum { FI__X, FI__W, FI__R, FI__B, FI__LENGTHS, FI__FIRST_HIDDEN, FI__FIRST_CELL, FI__PEEPHOLES };

/* Beyond this many products in a step, the tensor cores make up for a launch in each. */
#define FI__MOST_STEP_PRODUCTS (1 << 25)

typedef struct fi__gate_kind {
    char name[16];
    int parameters; /* how many of alpha and beta it takes */
} fi__gate_kind;

/* An activation, with the alpha and beta that the node gives it. Its operator has the defaults. */
typedef struct fi__gate_function {
    fi__gate_kind kind;
    fi__activation_parameters parameters;
} fi__gate_function;

typedef struct fi__layer {
    fi__graph *g;
    const fi__onnx_call *call;
    int gates;
    fi__size steps, batch;
    int64_t directions, hidden;
    bool is_reversed, is_batch_first;
    fi__gate_function functions[2][3];
    fi__value inputs;      /* [steps, batch, directions, gates * hidden] */
    fi__value weights;     /* [directions, gates * hidden, hidden] */
    fi__value bias;        /* [directions, gates * hidden] */
    fi__value lengths;     /* [batch] */
    fi__value first_state; /* [2, batch, directions, hidden] */
} fi__layer;

/* ---- Activations ---- */

static fi__value fi__apply_gate_function(const fi__layer *layer, const fi__gate_function *f,
                                         fi__value x) {
    return fi__activate(layer->g, layer->call, f->kind.name, &f->parameters, x);
}

/* Some converters write "sigmoid". */
static bool fi__equal_but_for_case(const char *a, const char *b) {
    while (*a && (*a | ' ') == (*b | ' ') && *b) a++, b++;
    return *a == *b;
}

static fi__gate_kind fi__gate_kind_named(const fi__onnx_call *call, const char *name) {
    static const fi__gate_kind known[] = {
        {"Sigmoid", 0},         {"Tanh", 0},       {"Relu", 0},
        {"Softsign", 0},        {"Softplus", 0},   {"LeakyRelu", 1},
        {"ThresholdedRelu", 1}, {"Elu", 1},        {"Affine", 2},
        {"ScaledTanh", 2},      {"HardSigmoid", 2}};
    for (int i = 0; i < FI__COUNT(known); i++)
        if (fi__equal_but_for_case(known[i].name, name)) return known[i];
    fi__fail(call->job, FI_ERROR_MODEL, "ONNX has no activation \"%.60s\"", name);
}

/* Returns whether they are the defaults. Each takes the next alpha and beta if it has any. */
static bool fi__read_gate_functions(fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    const onnx_attribute *names = onnx_find_attribute(call->node, "activations");
    const onnx_attribute *lists[] = {onnx_find_attribute(call->node, "activation_alpha"),
                                     onnx_find_attribute(call->node, "activation_beta")};
    int each = FI__MAX(layer->gates - 1, 1), taken[] = {0, 0};
    bool are_defaults = true;
    FI__REQUIRE(call, !names || names->count >= each * layer->directions,
                "it has too few activations");
    for (int i = 0; i < each * layer->directions; i++) {
        const char *usual = each > 1 && i % each == 0 ? "Sigmoid" : "Tanh";
        fi__gate_function *f = &layer->functions[i / each][i % each];
        f->kind = fi__gate_kind_named(call, names ? names->strings[i].data : usual);
        for (int k = 0; k < FI__MIN(f->kind.parameters, FI__COUNT(lists)); k++) {
            if (!lists[k] || taken[k] == lists[k]->count) continue;
            f->parameters.items[k] = &lists[k]->floats[taken[k]++];
        }
        are_defaults &= fi__equal_strings(f->kind.name, usual);
    }
    return are_defaults;
}

/* ---- Unrolled steps ---- */

/* One direction at one step. Its tensors are [1, batch, hidden or gates * hidden]. */
typedef struct fi__cell {
    const fi__layer *layer;
    int direction;
    fi__value weights, bias, input, hidden, memory;
} fi__cell;

static fi__value fi__gate_part(const fi__cell *cell, fi__value x, int gate) {
    int64_t hidden = cell->layer->hidden;
    return fi__fixed_slice(cell->layer->g, x, 2, gate * hidden, hidden);
}

static fi__value fi__recurrent_sums(const fi__cell *cell, fi__value hidden) {
    fi__graph *g = cell->layer->g;
    return fi__add(g, fi__matmul(g, hidden, cell->weights), cell->bias);
}

static fi__value fi__open_gate(const fi__cell *cell, int function, fi__value x) {
    const fi__layer *layer = cell->layer;
    double clip = fi__float_attribute(layer->call, "clip", INFINITY);
    if (!isinf(clip)) x = fi__clamp(layer->g, x, -clip, clip);
    return fi__apply_gate_function(layer, &layer->functions[cell->direction][function], x);
}

static fi__value fi__complement(fi__graph *g, fi__value x) {
    return fi__sub(g, fi__scalar(g, x->type, 1), x);
}

static void fi__step_gru(fi__cell *cell) {
    fi__graph *g = cell->layer->g;
    fi__value own = fi__recurrent_sums(cell, cell->hidden), sums = fi__add(g, own, cell->input);
    fi__value update = fi__open_gate(cell, 0, fi__gate_part(cell, sums, 0));
    fi__value reset = fi__open_gate(cell, 0, fi__gate_part(cell, sums, 1));
    fi__value recalled =
        fi__int_attribute(cell->layer->call, "linear_before_reset", 0)
            ? fi__mul(g, reset, fi__gate_part(cell, own, 2))
            : fi__gate_part(cell, fi__recurrent_sums(cell, fi__mul(g, reset, cell->hidden)), 2);
    fi__value fresh =
        fi__open_gate(cell, 1, fi__add(g, recalled, fi__gate_part(cell, cell->input, 2)));
    cell->hidden =
        fi__add(g, fi__mul(g, fi__complement(g, update), fresh), fi__mul(g, update, cell->hidden));
}

static fi__value fi__lstm_gate(const fi__cell *cell, fi__value sums, int gate) {
    fi__graph *g = cell->layer->g;
    fi__value x = fi__gate_part(cell, sums, gate), peepholes = cell->layer->call->in[FI__PEEPHOLES];
    if (peepholes) {
        fi__value own = fi__along(g, fi__fixed_slice(g, peepholes, 0, cell->direction, 1), 2, 3);
        x = fi__add(g, x,
                    fi__mul(g, fi__gate_part(cell, fi__cast(g, own, x->type), gate), cell->memory));
    }
    return fi__open_gate(cell, 0, x);
}

static void fi__step_lstm(fi__cell *cell) {
    const fi__layer *layer = cell->layer;
    fi__graph *g = layer->g;
    fi__value sums = fi__add(g, fi__recurrent_sums(cell, cell->hidden), cell->input);
    fi__value input = fi__lstm_gate(cell, sums, 0);
    fi__value forget = fi__int_attribute(layer->call, "input_forget", 0)
                           ? fi__complement(g, input)
                           : fi__lstm_gate(cell, sums, 2);
    fi__value fresh = fi__open_gate(cell, 1, fi__gate_part(cell, sums, 3));
    cell->memory = fi__add(g, fi__mul(g, forget, cell->memory), fi__mul(g, input, fresh));
    cell->hidden = fi__mul(
        g, fi__lstm_gate(cell, sums, 1),
        fi__apply_gate_function(layer, &layer->functions[cell->direction][2], cell->memory));
}

/* Of [any, batch, directions, width]. */
static fi__value fi__cell_rows(const fi__cell *cell, fi__value x, int64_t at) {
    fi__graph *g = cell->layer->g;
    x = fi__fixed_slice(g, fi__fixed_slice(g, x, 0, at, 1), 2, cell->direction, 1);
    return fi__drop_axes(g, x, 1u << 2);
}

static void fi__step_cell(fi__cell *cell) {
    if (cell->layer->gates == FI__LSTM_GATES) fi__step_lstm(cell);
    else if (cell->layer->gates == FI__GRU_GATES) fi__step_gru(cell);
    else
        cell->hidden = fi__open_gate(
            cell, 0, fi__add(cell->layer->g, fi__recurrent_sums(cell, cell->hidden), cell->input));
}

/* One direction of what FI__RECURRENCE gives for `steps`, which may be more than the layer has. */
static fi__value fi__unroll_direction(const fi__layer *layer, int direction, int64_t steps) {
    fi__graph *g = layer->g;
    fi__cell cell = FI__ZERO;
    cell.layer = layer;
    cell.direction = direction;
    cell.weights = fi__swap_last_axes(g, fi__fixed_slice(g, layer->weights, 0, direction, 1));
    cell.bias = fi__fixed_slice(g, layer->bias, 0, direction, 1);
    cell.hidden = fi__cell_rows(&cell, layer->first_state, 0);
    cell.memory = fi__cell_rows(&cell, layer->first_state, 1);
    fi__value inputs = fi__pad_to(g, layer->inputs, 0, fi__fixed(steps));
    fi__value *rows = FI__NEW(g->job, fi__value, steps + 2);
    bool may_end_early = layer->call->in[FI__LENGTHS] || !fi__is_fixed(layer->steps);
    for (int64_t count = 0; count < steps; count++) {
        int64_t step = direction || layer->is_reversed ? steps - 1 - count : count;
        const fi__cell before = cell;
        cell.input = fi__cell_rows(&cell, inputs, step);
        fi__step_cell(&cell);
        rows[step] = cell.hidden;
        if (!may_end_early) continue;
        fi__value is_real = fi__is_above(g, fi__along(g, layer->lengths, 1, 3), (double)step);
        rows[step] = fi__zero_unless(g, is_real, cell.hidden);
        cell.hidden = fi__where(g, is_real, cell.hidden, before.hidden);
        cell.memory = fi__where(g, is_real, cell.memory, before.memory);
    }
    rows[steps] = cell.hidden;
    rows[steps + 1] = cell.memory;
    return fi__with_unit_axis(g, fi__concat(g, rows, (int)steps + 2, 0), 2);
}

/* A number of steps that varies is unrolled to its most. */
static fi__value fi__unroll_layer(const fi__layer *layer) {
    const int most_steps = 1 << 16;
    if (fi__guard_above(layer->steps, most_steps))
        fi__fail(layer->g->job, FI_ERROR_UNSUPPORTED, "a layer of this kind takes at most %d steps",
                 most_steps);
    int64_t steps = FI__MIN(fi__most(layer->steps), (int64_t)most_steps);
    fi__value both[] = {fi__unroll_direction(layer, 0, steps),
                        layer->directions > 1 ? fi__unroll_direction(layer, 1, steps) : NULL};
    return fi__concat(layer->g, both, (int)layer->directions, 2);
}

/* ---- Operands ---- */

/* An input of the given sizes, widened; zeros if it is left out. */
static fi__value fi__layer_operand(const fi__layer *layer, int input, int rank,
                                   const fi__size *dims) {
    const fi__onnx_call *call = layer->call;
    fi__shape shape = fi__make_shape(call->job, rank, dims);
    fi__value x = call->in[input];
    if (!x) x = fi__full(layer->g, call->in[FI__X]->type, &shape, 0);
    FI__REQUIRE(call, fi__guard_same_shape(&x->shape, &shape), "input \"%s\" is %s, not %s",
                call->node->inputs[input], fi__dims_text(call, x),
                fi__shape_text(call->job, &shape));
    return fi__widened(layer->g, x);
}

/* The same for one with `rows` in each direction, and `columns` unless that is 0. */
static fi__value fi__layer_parameter(const fi__layer *layer, int input, int64_t rows,
                                     int64_t columns) {
    const fi__size dims[] = {fi__fixed(layer->directions), fi__fixed(rows), fi__fixed(columns)};
    return fi__layer_operand(layer, input, columns ? 3 : 2, dims);
}

/* Sets the weights and the input's share of the sums. */
static void fi__project_inputs(fi__layer *layer, fi__value x) {
    fi__graph *g = layer->g;
    int64_t width = layer->gates * layer->hidden, depth = fi__pin(fi__dim(x, 2));
    FI__REQUIRE(layer->call, depth && layer->hidden, "its input or its hidden state has no width");
    fi__size rows[] = {fi__fixed(1), fi__size_mul(layer->steps, layer->batch), fi__fixed(depth)};
    fi__size columns[] = {fi__fixed(1), fi__fixed(layer->directions * width), fi__fixed(depth)};
    fi__size sums[] = {layer->steps, layer->batch, fi__fixed(layer->directions), fi__fixed(width)};
    fi__value biases = fi__layer_parameter(layer, FI__B, 2 * width, 0);
    fi__value weights = fi__layer_parameter(layer, FI__W, width, depth);
    layer->weights = fi__layer_parameter(layer, FI__R, width, layer->hidden);
    layer->bias = fi__fixed_slice(g, biases, 1, width, width);
    fi__value product = fi__matmul(g, fi__reshape_to(g, x, 3, rows),
                                   fi__swap_last_axes(g, fi__reshape_to(g, weights, 3, columns)));
    fi__value input_bias = fi__along(g, fi__fixed_slice(g, biases, 1, 0, width), 2, 3);
    layer->inputs = fi__reshape_to(g, fi__add(g, product, input_bias), 4, sums);
    if (layer->gates == FI__LSTM_GATES)
        fi__layer_parameter(layer, FI__PEEPHOLES, 3 * layer->hidden, 0);
}

static fi__value fi__swap_leading_axes(fi__graph *g, fi__value x, bool swaps) {
    return swaps ? fi__swap_axes(g, x, 0, 1) : x;
}

static void fi__read_first_state(fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    fi__graph *g = layer->g;
    const fi__size dims[] = {fi__fixed(1), layer->batch, fi__fixed(layer->directions),
                             fi__fixed(layer->hidden)};
    const fi__size given[] = {dims[2 - layer->is_batch_first], dims[1 + layer->is_batch_first],
                              dims[3]};
    fi__value states[2], lengths = call->in[FI__LENGTHS];
    for (int i = 0; i < FI__COUNT(states); i++) {
        int input = layer->gates == FI__LSTM_GATES ? FI__FIRST_HIDDEN + i : FI__FIRST_HIDDEN;
        fi__value x = fi__layer_operand(layer, input, 3, given);
        states[i] = fi__reshape_to(g, fi__swap_leading_axes(g, x, !layer->is_batch_first), 4, dims);
    }
    layer->first_state = fi__concat(g, states, FI__COUNT(states), 0);
    fi__shape list = fi__make_shape(g->job, 1, &layer->batch);
    FI__REQUIRE(call, !lengths || fi__guard_same_shape(&lengths->shape, &list),
                "it needs one length for each of %lld sequences", (long long)layer->batch.value);
    layer->lengths =
        lengths ? fi__index_below(g, fi__cast(g, lengths, FI_I64), fi__size_plus(layer->steps, 1))
                : fi__broadcast(g, fi__size_value(g, FI_I64, layer->steps), &list);
}

static bool fi__suits_one_kernel(const fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    bool is_plain =
        layer->gates == FI__LSTM_GATES
            ? !call->in[FI__PEEPHOLES] && !fi__int_attribute(call, "input_forget", 0)
            : layer->gates != FI__GRU_GATES || fi__int_attribute(call, "linear_before_reset", 0);
    return is_plain && !onnx_find_attribute(call->node, "clip") && layer->inputs->type == FI_F32 &&
           !fi__is_empty(layer->inputs) &&
           layer->gates * layer->hidden <= FI__MOST_RECURRENT_SUMS &&
           fi__guess(layer->batch) <= FI__MOST_STEP_PRODUCTS / fi__guess(fi__count(layer->weights));
}

static fi__value fi__fuse_layer(const fi__layer *layer) {
    /* A length past the last step stands for all, and unlike the true one needs no launch. */
    fi__value lengths =
        layer->call->in[FI__LENGTHS]
            ? layer->lengths
            : fi__full(layer->g, FI_I64, &layer->lengths->shape, (double)FI__MAX_ELEMENTS);
    const fi__value operands[] = {layer->inputs, layer->weights, layer->bias, layer->first_state,
                                  lengths};
    fi__node draft = fi__draft(FI__RECURRENCE, FI_F32, &layer->first_state->shape, operands, 5);
    draft.shape.dims[0] = fi__size_plus(layer->steps, 2);
    draft.as.is_reversed = layer->is_reversed;
    return fi__finish(layer->g, &draft);
}

/* The variant is the number of gates. */
static fi__value fi__import_recurrent(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[FI__X];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 3 && fi__rank(call->in[FI__R]) == 3,
                "its input and its recurrence weights must be floats with three axes");
    fi__layer layer = FI__ZERO;
    layer.g = g;
    layer.call = call;
    layer.gates = call->variant;
    layer.is_batch_first = fi__int_attribute(call, "layout", 0) != 0;
    layer.is_reversed = fi__attribute_is(call, "direction", "reverse");
    layer.directions = 1 + fi__attribute_is(call, "direction", "bidirectional");
    layer.steps = fi__dim(x, layer.is_batch_first);
    layer.batch = fi__dim(x, !layer.is_batch_first);
    layer.hidden = fi__int_attribute(call, "hidden_size", fi__pin(fi__dim(call->in[FI__R], 2)));
    bool has_usual_functions = fi__read_gate_functions(&layer);
    fi__project_inputs(&layer, fi__swap_leading_axes(g, fi__widened(g, x), layer.is_batch_first));
    fi__read_first_state(&layer);

    fi__value all = has_usual_functions && fi__suits_one_kernel(&layer) ? fi__fuse_layer(&layer)
                                                                        : fi__unroll_layer(&layer);
    for (int i = 1; i < call->output_count; i++) {
        fi__size row = fi__size_plus(fi__dim(all, 0), i - 3);
        fi__value last = fi__drop_axes(g, fi__slice(g, all, 0, row, fi__fixed(1), 1), 1u);
        if (call->in[FI__LENGTHS]) /* as in ONNX Runtime, an empty sequence has no state */
            last = fi__zero_unless(g, fi__is_above(g, fi__along(g, layer.lengths, 0, 3), 0), last);
        call->out[i] = fi__cast(g, fi__swap_leading_axes(g, last, !layer.is_batch_first), x->type);
    }
    fi__value steps = fi__slice(g, all, 0, fi__fixed(0), layer.steps, 1);
    return fi__cast(g, fi__swap_axes(g, steps, 1, layer.is_batch_first ? 0 : 2), x->type);
}

#define FI__RECURRENT_ATTRIBUTES                                                                   \
    "activations:strings activation_alpha:floats activation_beta:floats clip:float "               \
    "direction=forward|reverse|bidirectional hidden_size:size layout=0|1"

static const fi__operator fi__recurrent_rows[] = {
    {"RNN", fi__import_recurrent, 1, 7, 3, 6, 2, 0, FI__RECURRENT_ATTRIBUTES},
    {"GRU", fi__import_recurrent, FI__GRU_GATES, 7, 3, 6, 2, 0,
     FI__RECURRENT_ATTRIBUTES " linear_before_reset:int"},
    {"LSTM", fi__import_recurrent, FI__LSTM_GATES, 7, 3, 8, 3, 0,
     FI__RECURRENT_ATTRIBUTES " input_forget=0|1"},
};
FI__DEFINE_FAMILY(fi__recurrent_operators, fi__recurrent_rows)
