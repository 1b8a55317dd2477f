/* The user's own operators. One with an expression becomes a map, and any other a call. */
#include "import/importer.h"

#include "base/text.h"
#include "reference/reference.h"

#include <ctype.h>

enum { FI__MOST_EXPRESSION_INPUTS = 3, FI__MOST_SHOWN_ELEMENTS = 64 };

/* ---- At load ---- */

const fi_custom_operator *fi__custom_operator_of(const fi_options *options, const onnx_node *node) {
    for (int i = options->custom_operator_count - 1; i >= 0; i--) {
        const fi_custom_operator *each = &options->custom_operators[i];
        if (fi__equal_strings(each->domain, node->domain) &&
            fi__equal_strings(each->name, node->op_type))
            return each;
    }
    return NULL;
}

const char *fi__custom_obstacle(fi__job *job, const fi__step *step) {
    const onnx_node *node = step->node;
    for (int i = 0; i < node->attribute_count; i++) {
        onnx_attribute_kind kind = node->attributes[i].kind;
        if (fi__is_annotation(&node->attributes[i])) continue;
        if (kind != ONNX_ATTRIBUTE_INT && kind != ONNX_ATTRIBUTE_INTS &&
            kind != ONNX_ATTRIBUTE_FLOAT && kind != ONNX_ATTRIBUTE_FLOATS &&
            kind != ONNX_ATTRIBUTE_STRING)
            return fi__format(job, "attribute %.60s, which is neither numbers nor a string",
                              node->attributes[i].name);
    }
    if (!step->custom->expression) return NULL;
    bool has_inputs = node->input_count >= 1 && node->input_count <= FI__MOST_EXPRESSION_INPUTS;
    for (int i = 0; i < step->input_count; i++) has_inputs &= step->inputs[i] != FI__OMITTED;
    return has_inputs && node->output_count == 1
               ? NULL
               : "other operands than an expression's 1 to 3 inputs and 1 output";
}

/* ---- The node, as callbacks see it ---- */

/* Whether the user's code sees sizes while a plan is made or run. That of an expression alone does
   not, and its `reference` runs only in plans for one shape. */
static bool fi__shows_sizes(const fi_custom_operator *definition) {
    return definition->shape || definition->launch;
}

static fi_tensor fi__tensor_like(const fi_custom_operator *definition, fi_type type,
                                 const fi__shape *shape) {
    fi_tensor tensor = {type, shape->rank, FI__ZERO, NULL, FI_MEMORY_HOST, 0, NULL};
    for (int axis = 0; axis < shape->rank; axis++)
        tensor.shape[axis] =
            (fi__shows_sizes(definition) ? fi__pin : fi__actual)(shape->dims[axis]);
    return tensor;
}

static fi__custom *fi__describe_custom(const fi__onnx_call *call) {
    fi__job *job = call->job;
    const fi__step *step = fi__current_step(call);
    fi_attribute *attributes = FI__NEW(job, fi_attribute, call->node->attribute_count);
    int attribute_count = 0;
    for (int i = 0; i < call->node->attribute_count; i++) {
        const onnx_attribute *given = &call->node->attributes[i];
        if (fi__is_annotation(given)) continue;
        fi_attribute attribute = {given->name, given->count, given->ints, given->floats,
                                  given->strings ? given->strings->data : NULL};
        attributes[attribute_count++] = attribute;
    }
    fi_tensor *inputs = FI__NEW(job, fi_tensor, call->input_count);
    for (int i = 0; i < call->input_count; i++) {
        fi__value x = call->in[i];
        if (!x) continue;
        inputs[i] = fi__tensor_like(step->custom, x->type, &x->shape);
        if (fi__shows_sizes(step->custom) && x->is_constant && !fi__is_empty(x) &&
            !fi__guard_above(fi__count(x), FI__MOST_SHOWN_ELEMENTS))
            inputs[i].data = FI__COPY(job, &job->scratch, char, fi__evaluate_constant(job, x),
                                      fi_tensor_bytes(&inputs[i]));
    }
    fi__custom custom = {step->custom,
                         {&call->importer->script->nodes[step->node_index], attributes,
                          attribute_count, inputs, call->input_count,
                          FI__NEW(job, fi_tensor, call->output_count), call->output_count, NULL, 0,
                          NULL, step->custom->user},
                         NULL};
    return FI__COPY(job, &job->scratch, fi__custom, &custom, 1);
}

/* Each output starts with the type of the first input, and the shape that all broadcast to. */
static void fi__settle_outputs(const fi__onnx_call *call, fi__custom *custom) {
    const fi_custom_operator *definition = custom->definition;
    fi__shape shape = FI__ZERO;
    fi_type type = call->input_count && call->in[0] ? call->in[0]->type : FI_NO_TYPE;
    bool broadcasts = definition->expression || !definition->shape;
    for (int i = 0; i < (broadcasts ? call->input_count : FI__MIN(call->input_count, 1)); i++)
        if (call->in[i]) shape = fi__broadcast_shapes(call->job, &shape, &call->in[i]->shape);
    fi_tensor *outputs = custom->call.outputs;
    for (int i = 0; i < call->output_count; i++)
        outputs[i] = fi__tensor_like(definition, type, &shape);
    if (!fi__shows_sizes(definition)) return;
    const char *fault = definition->shape ? definition->shape(&custom->call) : NULL;
    FI__REQUIRE(call, !fault, "%s", fault);
    for (int i = 0; i < call->output_count; i++) {
        FI__REQUIRE(call, fi_type_size(outputs[i].type), "output %d has been given no type", i + 1);
        FI__REQUIRE(call, outputs[i].rank >= 0 && outputs[i].rank <= FI_MAX_RANK,
                    "output %d has been given rank %d", i + 1, outputs[i].rank);
        fi__shape own = fi__fixed_shape(call->job, outputs[i].rank, outputs[i].shape);
        FI__REQUIRE(call, !definition->expression || fi__guard_same_shape(&own, &shape),
                    "an expression gives the shape %s, not %s", fi__shape_text(call->job, &shape),
                    fi__shape_text(call->job, &own));
        outputs[i] = fi__tensor_like(definition, outputs[i].type, &own);
    }
}

/* ---- Expressions ---- */

static bool fi__is_word_character(char c) {
    return c == '_' || fi__is_letter(c) || isdigit((unsigned char)c);
}

/* A name from the model enters the source only as a word that the user's own text has already. */
static bool fi__has_word(const char *text, const char *word) {
    for (size_t length; *text; text += FI__MAX(length, 1)) {
        for (length = 0; fi__is_word_character(text[length]);) length++;
        if (length && !strncmp(text, word, length) && !word[length])
            return !isdigit((unsigned char)*word);
    }
    return false;
}

static const char *fi__expression_body(fi__job *job, const fi__custom *custom) {
    fi__text body = FI__ZERO;
    for (int i = 0; i < custom->call.attribute_count; i++) {
        const fi_attribute *attribute = &custom->call.attributes[i];
        if (attribute->count != 1 || !fi__has_word(custom->definition->expression, attribute->name))
            continue;
        uint32_t bits = 0;
        if (attribute->floats) {
            memcpy(&bits, attribute->floats, sizeof bits);
            fi__append(job, &body, "const float %s = __uint_as_float(%luu); ", attribute->name,
                       (unsigned long)bits);
        } else if (attribute->ints) {
            fi__append(job, &body, "const i64 %s = i64(%lluu); ", attribute->name,
                       (unsigned long long)attribute->ints[0]);
        }
    }
    fi__append(job, &body, "return %s\n;", custom->definition->expression);
    return body.items;
}

static fi__value fi__import_custom(fi__graph *g, const fi__onnx_call *call) {
    fi__custom *custom = fi__describe_custom(call);
    fi__settle_outputs(call, custom);
    if (custom->definition->expression) {
        custom->body = fi__expression_body(call->job, custom);
        return fi__custom_map(g, custom, call->in);
    }
    for (int i = 0; i < call->output_count; i++) call->out[i] = fi__call(g, custom, call->in, i);
    return call->out[0];
}

const fi__operator *fi__custom_row(void) {
    static const fi__operator row = {"",           fi__import_custom, 0, 1, 0,
                                     FI__VARIADIC, FI__VARIADIC,      0, ""};
    return &row;
}
