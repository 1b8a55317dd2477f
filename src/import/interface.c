/* The model's inputs and outputs, as they enter the first segment and leave the last. */
#include "import/importer.h"

#include "base/text.h"

void fi__define_model_inputs(fi__importer *im, const fi_tensor *inputs) {
    const fi__script *script = im->script;
    im->shapes_vary = script->inputs_vary;
    for (int slot = 0; slot < script->input_count; slot++) {
        fi__shape shape = fi__make_shape(im->job, inputs[slot].rank, inputs[slot].shape);
        fi__value input = fi__slot_value(im->g, slot, inputs[slot].type, &shape);
        const fi__pixel_slot *pixels = &script->names->pixels[slot];
        if (pixels->binding)
            input = fi__from_pixels(im->g, pixels, script->inputs[slot].name, input);
        fi__define(im, script->names->first_input + slot, fi__tensor_meaning(input, false));
    }
}

static bool fi__is_named_exactly(const fi__importer *im, const char *output) {
    fi_names asked = im->job->options->extra_outputs;
    for (int i = 0; i < asked.count; i++)
        if (fi__equal_strings(asked.items[i], output)) return true;
    return false;
}

void fi__add_model_outputs(fi__importer *im) {
    const fi__script *script = im->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi_tensor_info *info = &script->outputs[i];
        fi__meaning meaning = fi__look_up(im, script->names->outputs[i]);
        /* A wildcard cannot tell sequences and optionals from tensors. */
        fi__shape empty = {1, {0}};
        if (!meaning.value && i >= script->own_output_count &&
            !fi__is_named_exactly(im, info->name))
            meaning.value = fi__constant(im->g, FI_F32, &empty, "");
        if (!meaning.value)
            fi__fail(im->job, FI_ERROR_UNSUPPORTED,
                     "output \"%s\" is %s: only dense tensors are supported", info->name,
                     fi__kind_text(meaning.kind));
        const fi__pixel_slot *pixels = &script->names->pixels[script->input_count + i];
        if (pixels->binding)
            meaning.value = fi__to_pixels(im->g, pixels, info->name, meaning.value);
        if (info->type && info->type != meaning.value->type)
            fi__fail(im->job, FI_ERROR_MODEL,
                     "output \"%s\" is declared as %s, but comes out as %s", info->name,
                     fi_type_name(info->type), fi_type_name(meaning.value->type));
        fi__add_output(im->g, meaning.value, script->input_count + i);
    }
}
