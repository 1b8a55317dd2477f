/* The model's inputs and outputs, as they enter the first segment and leave the last. */
#include "import/importer.h"

#include "base/text.h"

#include <stdio.h>

enum { FI__MOST_REMARKS = 3 };

/* ---- Inputs ---- */

static void fi__define_given_input(fi__importer *im, int slot, const fi_tensor *given,
                                   const fi__size *dims) {
    const fi__script *script = im->script;
    fi__shape shape = dims ? fi__make_shape(im->job, given->rank, dims)
                           : fi__fixed_shape(im->job, given->rank, given->shape);
    fi__value input = fi__slot_value(im->g, slot, given->type, &shape);
    const fi__pixel_slot *pixels = &script->names->pixels[slot];
    if (pixels->binding) input = fi__from_pixels(im->g, pixels, script->inputs[slot].name, input);
    fi__define(im, script->names->inputs[slot], fi__of_tensor(input));
}

/* A default needs no defining: it is looked up as any other weight is. */
void fi__define_model_inputs(fi__importer *im, const fi_tensor *inputs, int count,
                             const fi__size *variables) {
    const fi__names *names = im->script->names;
    for (int slot = 0; slot < fi__input_slot_count(im->script); slot++) {
        int name = names->inputs[slot];
        if (slot < count && fi__is_given(&inputs[slot])) {
            fi__define_given_input(im, slot, &inputs[slot], variables);
            if (variables) variables += inputs[slot].rank;
        } else if (!names->all[name].initializer) {
            fi__binding_of(im, name)->kind = FI__EMPTY_OPTIONAL;
        }
    }
}

/* Appends to the error what is odd about one input, and returns whether anything is. */
static bool fi__remark_on_input(const fi__given_inputs *s, int slot) {
    const fi_tensor_info *infos = s->script->inputs, *info = &infos[slot];
    size_t used = strlen(s->error->message), room = sizeof s->error->message - used;
    char *end = s->error->message + used;
    if (!info->rank && s->inputs[slot].rank)
        return snprintf(end, room, "; input \"%s\" has rank %d, but is declared as a scalar",
                        info->name, s->inputs[slot].rank) > 0;
    for (int axis = 0; axis < info->rank; axis++) {
        fi__input_axis first = s->script->names->symbol_axes[slot * FI_MAX_RANK + axis];
        const fi_tensor *other = &s->inputs[first.input];
        long long size = s->inputs[slot].shape[axis];
        if (fi__is_given(other) && other->shape[first.axis] != size)
            return snprintf(end, room, "; \"%s\" is %lld in input \"%s\", but %lld in input \"%s\"",
                            info->symbols[axis], (long long)other->shape[first.axis],
                            infos[first.input].name, size, info->name) > 0;
    }
    return false;
}

/* Axes that share a name need not be equal, nor a declared scalar be one. If shapes then do not
   fit, though, that is the likely cause. */
void fi__blame_inputs(void *data) {
    const fi__given_inputs *s = (const fi__given_inputs *)data;
    if (s->error->status != FI_ERROR_MODEL) return;
    int remarks = 0;
    for (int slot = 0; slot < s->count && remarks < FI__MOST_REMARKS; slot++)
        remarks += fi__is_given(&s->inputs[slot]) && fi__remark_on_input(s, slot);
    if (remarks) s->error->status = FI_ERROR_INPUT;
}

/* ---- Outputs ---- */

static bool fi__is_named_exactly(const fi__importer *im, const char *output) {
    fi_names asked = im->job->options->extra_outputs;
    for (int i = 0; i < asked.count; i++)
        if (fi__equal_strings(asked.items[i], output)) return true;
    return false;
}

void fi__add_model_outputs(fi__importer *im) {
    const fi__script *script = im->script;
    for (int i = 0; i < fi__output_slot_count(script); i++) {
        const fi_tensor_info *info = &script->outputs[i];
        fi__binding binding = fi__look_up(im, script->names->outputs[i]);
        /* A wildcard cannot tell sequences and optionals from tensors. */
        fi__shape empty = {1, {fi__fixed(0)}};
        if (!binding.value && i >= script->own_output_count && i < script->output_count &&
            !fi__is_named_exactly(im, info->name))
            binding.value = fi__constant(im->g, FI_F32, &empty, "");
        if (!binding.value)
            fi__fail(im->job, FI_ERROR_UNSUPPORTED,
                     "output \"%s\" is %s: only dense tensors are supported", info->name,
                     fi__kind_text(binding.kind));
        const fi__pixel_slot *pixels = &script->names->pixels[fi__output_slot(script, i)];
        if (pixels->binding)
            binding.value = fi__to_pixels(im->g, pixels, info->name, binding.value);
        if (info->type && info->type != binding.value->type)
            fi__fail(im->job, FI_ERROR_MODEL,
                     "output \"%s\" is declared as %s, but comes out as %s", info->name,
                     fi_type_name(info->type), fi_type_name(binding.value->type));
        fi__add_output(im->g, binding.value, fi__output_slot(script, i));
    }
}
