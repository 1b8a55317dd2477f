/* Checks nodes against the operator tables. What is malformed fails at once. What is valid but
   beyond us is an obstacle, and all obstacles are reported together. */
#include "import/script.h"

#include "base/text.h"

#include <ctype.h>

/* ---- Attributes ---- */

/* Whether `text` starts with all of `word`, and one of `ends` or the end of the text follows. */
static bool fi__starts_with_word(const char *text, const char *word, const char *ends) {
    return !word[strcspn(word, ends)] && fi__starts_with(text, word) &&
           strchr(ends, text[strlen(word)]);
}

static const char *fi__next_entry(const char *entry) {
    entry += strcspn(entry, " ");
    return *entry ? entry + 1 : entry;
}

/* What follows `name` in the operator's list of attributes, from the ':' or '=' on, or NULL. */
static const char *fi__attribute_rule(const fi__operator *row, const char *name) {
    for (const char *entry = row->attributes; *entry; entry = fi__next_entry(entry)) {
        entry += *entry == '!';
        if (fi__starts_with_word(entry, name, ":= ")) return entry + strlen(name);
    }
    return NULL;
}

typedef struct fi__attribute_form {
    const char *name, *description;
    onnx_attribute_kind kind;
    int64_t least, most;
} fi__attribute_form;

static const fi__attribute_form *fi__attribute_form_of(const char *rule) {
    static const fi__attribute_form forms[] = {
        {"int", "an integer", ONNX_ATTRIBUTE_INT, INT64_MIN, INT64_MAX},
        {"ints", "a list of integers", ONNX_ATTRIBUTE_INTS, INT64_MIN, INT64_MAX},
        {"size", "a positive size", ONNX_ATTRIBUTE_INT, 1, FI__MAX_ELEMENTS},
        {"sizes", "a list of positive sizes", ONNX_ATTRIBUTE_INTS, 1, FI__MAX_ELEMENTS},
        {"window", "a list of positive sizes", ONNX_ATTRIBUTE_INTS, 1, FI__MAX_ELEMENTS},
        {"margins", "a list of sizes", ONNX_ATTRIBUTE_INTS, 0, FI__MAX_ELEMENTS},
        {"offsets", "a list of offsets", ONNX_ATTRIBUTE_INTS, -FI__MAX_ELEMENTS, FI__MAX_ELEMENTS},
        {"type", "an element type", ONNX_ATTRIBUTE_INT, 1, INT32_MAX},
        {"float", "a float", ONNX_ATTRIBUTE_FLOAT, 0, 0},
        {"floats", "a list of floats", ONNX_ATTRIBUTE_FLOATS, 0, 0},
        {"tensor", "a tensor", ONNX_ATTRIBUTE_TENSOR, 0, 0},
        {"graph", "a graph", ONNX_ATTRIBUTE_GRAPH, 0, 0},
        {"type_proto", "a type", ONNX_ATTRIBUTE_TYPE, 0, 0},
        {"strings", "a list of strings", ONNX_ATTRIBUTE_STRINGS, 0, 0},
        {"string", "a string", ONNX_ATTRIBUTE_STRING, 0, 0}};
    const char *name = *rule == ':' ? rule + 1 : isdigit((unsigned char)rule[1]) ? "int" : "string";
    const fi__attribute_form *form = forms;
    while (!fi__starts_with_word(name, form->name, " ")) form++;
    return form;
}

static bool fi__has_kind(const onnx_attribute *attribute, onnx_attribute_kind kind) {
    if (attribute->kind == kind) return true;
    if (attribute->count != 1) return false;
    return (kind == ONNX_ATTRIBUTE_INT && attribute->kind == ONNX_ATTRIBUTE_INTS) ||
           (kind == ONNX_ATTRIBUTE_FLOAT && attribute->kind == ONNX_ATTRIBUTE_FLOATS);
}

static bool fi__has_form(const onnx_attribute *attribute, const fi__attribute_form *form) {
    if (!fi__has_kind(attribute, form->kind) || *attribute->ref_attr_name) return false;
    for (int i = 0; attribute->ints && i < attribute->count; i++)
        if (attribute->ints[i] < form->least || attribute->ints[i] > form->most) return false;
    return true;
}

/* `choices` is such as "=a|b". */
static bool fi__is_among(const char *value, const char *choices) {
    for (; *choices && *choices != ' '; choices += 1 + strcspn(choices + 1, "| "))
        if (fi__starts_with_word(choices + 1, value, "| ")) return true;
    return false;
}

static const char *fi__attribute_obstacle(fi__job *job, const fi__operator *row,
                                          const onnx_attribute *attribute) {
    if (fi__is_annotation(attribute)) return NULL;
    const char *rule = fi__attribute_rule(row, attribute->name);
    if (!rule) return fi__format(job, "attribute %.60s", attribute->name);
    const fi__attribute_form *form = fi__attribute_form_of(rule);
    if (!fi__has_form(attribute, form))
        fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must be %s", attribute->name,
                 form->description);
    if (attribute->tensors) return fi__tensor_obstacle(job, attribute->tensors);
    if (fi__equal_strings(form->name, "type") && !fi__type_from_onnx(attribute->ints[0]))
        return fi__format(job, "%s=%s", attribute->name, onnx_element_name(attribute->ints[0]));
    if (fi__equal_strings(form->name, "window") && attribute->count > FI__MAX_SPATIAL)
        return fi__format(job, "%d spatial axes", attribute->count);
    if (*rule != '=') return NULL;
    const char *value = attribute->ints ? fi__format(job, "%lld", (long long)attribute->ints[0])
                                        : attribute->strings[0].data;
    /* Some converters write an empty auto_pad for the default. */
    if (!*value && fi__is_among("NOTSET", rule)) return NULL;
    return fi__is_among(value, rule) ? NULL : fi__format(job, "%s=%.60s", attribute->name, value);
}

/* ---- Nodes ---- */

static void fi__check_required_attributes(fi__job *job, const fi__step *step) {
    for (const char *entry = step->row->attributes; *entry; entry = fi__next_entry(entry)) {
        if (*entry != '!') continue;
        const char *name = fi__format(job, "%.*s", (int)strcspn(entry + 1, ":="), entry + 1);
        if (!onnx_find_attribute(step->node, name))
            fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" is missing", name);
    }
}

static void fi__check_operand_counts(fi__job *job, const fi__step *step) {
    const fi__operator *row = step->row;
    const onnx_node *node = step->node;
    if (node->input_count > row->max_inputs && !*node->domain)
        fi__fail(job, FI_ERROR_MODEL, "it has %d inputs, but takes at most %d", node->input_count,
                 row->max_inputs);
    int required = row->min_inputs;
    /* A Loop may leave out its first two, and flattening has checked the rest. */
    if (row->max_inputs == FI__VARIADIC && step->first == step->last)
        required = FI__MAX(required, node->input_count);
    for (int i = 0; i < required; i++)
        if (i >= node->input_count || step->inputs[i] == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "input %d of %d is missing", i + 1, required);
    for (int i = row->max_outputs; i < node->output_count; i++)
        if (step->outputs[i] != FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "it has %d outputs, but gives at most %d",
                     node->output_count, row->max_outputs);
}

static const char *fi__operand_obstacle(fi__job *job, const fi__names *names,
                                        const fi__step *step) {
    const char *detail = step->custom ? fi__custom_obstacle(job, step) : step->obstacle;
    for (int i = 0; !detail && i < step->input_count; i++)
        if (step->inputs[i] != FI__OMITTED)
            detail = fi__tensor_obstacle(job, names->all[step->inputs[i]].initializer);
    return detail ? fi__format(job, "%s with %s", step->node->op_type, detail) : NULL;
}

/* Outside ONNX's domain an operator may gain inputs and outputs with no new version, so one that we
   do not know is no fault of the file. */
static const char *fi__unknown_operand(fi__job *job, const fi__step *step) {
    const onnx_node *node = step->node;
    if (!*node->domain) return NULL;
    for (int i = step->row->max_inputs; i < node->input_count; i++)
        if (step->inputs[i] != FI__OMITTED)
            return fi__format(job, "input %d, \"%.60s\"", i + 1, node->inputs[i]);
    for (int i = step->row->max_outputs; i < node->output_count; i++)
        if (step->outputs[i] != FI__OMITTED)
            return fi__format(job, "output %d, \"%.60s\"", i + 1, node->outputs[i]);
    return NULL;
}

/* Such as "StringSplit" or "Pad with mode=mirror", or NULL. */
static const char *fi__step_obstacle(fi__job *job, const fi__names *names, const fi__step *step) {
    const onnx_node *node = step->node;
    if (step->is_part || step->custom) return fi__operand_obstacle(job, names, step);
    if (*node->domain && !step->row)
        return fi__format(job, "%.80s.%.80s", node->domain, node->op_type);
    if (!step->opset) fi__fail(job, FI_ERROR_MODEL, "the model does not say which opset it uses");
    if (!step->row) return fi__format(job, "%.80s", node->op_type);
    if (step->row->since > step->opset)
        return fi__format(job, "%s of opset %d", node->op_type, step->opset);
    for (int i = 0; i < node->attribute_count; i++) {
        const char *detail = fi__attribute_obstacle(job, step->row, &node->attributes[i]);
        if (detail) return fi__format(job, "%s with %s", node->op_type, detail);
    }
    const char *unknown = fi__unknown_operand(job, step);
    if (unknown) return fi__format(job, "%s with %s", node->op_type, unknown);
    const char *obstacle = fi__operand_obstacle(job, names, step);
    if (obstacle) return obstacle;
    fi__check_required_attributes(job, step);
    fi__check_operand_counts(job, step);
    return NULL;
}

/* ---- Rows, by domain and name ---- */

static fi__key fi__operator_key(const char *domain, const char *name) {
    return fi__mix_string(domain == FI__ANY_DOMAIN ? 0 : fi__mix_string(0, domain), name);
}

/* An operator's rows, which may come from several families, lie at its key and those after it. */
static fi__table fi__index_operators(fi__job *job) {
    fi__table index = FI__ZERO;
    const fi__family *family;
    for (int number = 0, count; (family = fi__operator_family(number)); number++) {
        for (const fi__operator *row = family->rows(&count); count--; row++) {
            fi__key key = fi__operator_key(family->domain, row->name);
            while (fi__table_get(&index, key)) key++;
            fi__table_put(job, &job->scratch, &index, key, (void *)row);
        }
    }
    return index;
}

/* The newest row that covers the step's opset, or else one that does not; NULL if there is none. */
static const fi__operator *fi__find_row(const fi__table *index, const fi__step *step) {
    fi__key key = fi__operator_key(step->node->domain, step->node->op_type);
    if (!fi__table_get(index, key)) key = fi__operator_key(FI__ANY_DOMAIN, step->node->op_type);
    const fi__operator *best = NULL, *row;
    while ((row = (const fi__operator *)fi__table_get(index, key++)))
        if (!best || best->since > step->opset ||
            (row->since <= step->opset && row->since > best->since))
            best = row;
    return best;
}

/* ---- The report ---- */

typedef struct fi__refusal {
    const char *obstacle;
    FI__ARRAY(const char *) nodes;
} fi__refusal;

typedef struct fi__refusals {
    FI__ARRAY(fi__refusal *) list;
    fi__table by_obstacle;
    int node_count;
} fi__refusals;

static void fi__refuse_node(fi__job *job, fi__refusals *all, const char *obstacle,
                            const char *node) {
    fi__refusal *refusal =
        FI__TOUCH(job, fi__refusal, all->by_obstacle, fi__mix_string(0, obstacle));
    if (!refusal->obstacle) FI__PUSH(job, all->list, refusal);
    refusal->obstacle = obstacle;
    fi__log(job, "unsupported: node \"%s\", %s", node, obstacle);
    FI__PUSH(job, refusal->nodes, node);
    all->node_count++;
}

static const char fi__refusal_remedy[] =
    "Export the model again without them, for example at another opset or with no optimiser's "
    "fused operators, or supply them as custom operators (fi_options.custom_operators).";

/* Such as `9 unsupported nodes: StringSplit (8), Adam (1)`, with as many kinds as fit `room`. */
static const char *fi__refusal_counts(fi__job *job, const fi__refusals *all, size_t room) {
    fi__text text = FI__ZERO;
    fi__append(job, &text, "%d unsupported node%s:", all->node_count,
               all->node_count == 1 ? "" : "s");
    for (int i = 0; i < all->list.count; i++) {
        const fi__refusal *refusal = all->list.items[i];
        const char *next = fi__format(job, "%s (%d)", refusal->obstacle, refusal->nodes.count);
        if ((size_t)text.count + strlen(next) + sizeof ",  and 2147483647 more kinds" > room)
            return fi__format(job, "%s and %d more kinds", text.items, all->list.count - i);
        fi__append(job, &text, "%s %s", i ? "," : "", next);
    }
    return text.items;
}

/* Such as `StringSplit ("a", "b" and 7 more); Adam ("c")`, with up to `limit` names of a kind. */
static const char *fi__refused_names(fi__job *job, const fi__refusals *all, int limit) {
    fi__text text = FI__ZERO;
    for (int kind = 0; kind < all->list.count; kind++) {
        const fi__refusal *refusal = all->list.items[kind];
        int count = refusal->nodes.count;
        fi__append(job, &text, "%s%s (", kind ? "; " : "", refusal->obstacle);
        for (int i = 0; i < FI__MIN(count, limit); i++)
            fi__append(job, &text, "%s\"%.300s\"", i ? ", " : "", refusal->nodes.items[i]);
        if (count > limit) fi__append(job, &text, " and %d more", count - limit);
        fi__append(job, &text, ")");
    }
    return text.items;
}

/* The names of the nodes get what room is left. The log has them all. */
static FI__NO_RETURN void fi__report_refusals(fi__job *job, const fi__refusals *all) {
    const size_t room = sizeof job->error->message;
    const char *counts =
        fi__refusal_counts(job, all, room - sizeof fi__refusal_remedy - strlen(". "));
    const char *summary = fi__format(job, "%s. %s", counts, fi__refusal_remedy);
    job->subject = NULL;
    for (int limit = FI__MIN(all->node_count, (int)room); limit; limit = limit * 7 / 8) {
        const char *whole =
            fi__format(job, "%s The nodes: %s", summary, fi__refused_names(job, all, limit));
        if (strlen(whole) < room) fi__fail(job, FI_ERROR_UNSUPPORTED, "%s", whole);
    }
    fi__fail(job, FI_ERROR_UNSUPPORTED, "%s", summary);
}

static fi__refusals fi__match_steps(fi__job *job, const fi__names *names, fi__step *steps,
                                    int count) {
    const char *outer_subject = job->subject;
    fi__table index = fi__index_operators(job);
    fi__refusals refusals = FI__ZERO;
    for (fi__step *step = steps; step < steps + count; step++) {
        if (!step->is_needed) continue;
        job->subject = step->subject;
        /* Branches and loops have several steps, and stay ours. */
        if (step->first == step->last)
            step->custom = fi__custom_operator_of(job->options, step->node);
        if (step->custom) step->row = fi__custom_row();
        else if (!step->is_part) step->row = fi__find_row(&index, step);
        const char *obstacle = fi__step_obstacle(job, names, step);
        if (obstacle) fi__refuse_node(job, &refusals, obstacle, step->name);
    }
    job->subject = outer_subject;
    return refusals;
}

void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count) {
    fi__refusals refusals = fi__match_steps(job, names, steps, count);
    if (refusals.node_count) fi__report_refusals(job, &refusals);
}

void fi__check_support(fi__job *job, const onnx_model *model) {
    fi__flat_model flat = fi__flatten(job, &job->scratch, model);
    fi__refusals refusals = fi__match_steps(job, flat.names, flat.steps, flat.script->step_count);
    if (refusals.node_count)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "%s is not supported",
                 refusals.list.items[0]->obstacle);
}
