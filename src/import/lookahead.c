/* One wait should bring all that is ready. So the script notes which tensors will decide a size,
   and a segment that waits for the GPU anyway reads back those that it has. */
#include "import/importer.h"

enum { FI__MOST_EARLY_READBACKS = 16 }; /* each is a variable, by which plans differ */

/* How many of its first inputs are sizes if its result is. */
static int fi__size_operands(const fi__step *step) {
    static const char *const moves[] = {"Cast",  "Gather",  "Identity", "Reshape",
                                        "Slice", "Squeeze", "Unsqueeze"};
    static const char *const computes[] = {"Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor",
                                           "Max", "Min", "Mod",  "Mul",  "Neg",    "Sub"};
    for (int i = 0; i < FI__COUNT(moves); i++)
        if (fi__equal_strings(step->row->name, moves[i])) return 1;
    for (int i = 0; i < FI__COUNT(computes); i++)
        if (fi__equal_strings(step->row->name, computes[i])) return step->input_count;
    return 0;
}

static bool fi__is_trip_count(const fi__step *step, int at, int input) {
    return step->loop && step->loop->is_counted && at == step->loop->test - 1 && !input;
}

void fi__note_uses_as_sizes(fi__names *names, const fi__step *steps, int count) {
    for (int at = count - 1; at >= 0; at--) {
        const fi__step *step = &steps[at];
        if (!step->is_needed) continue;
        int result = step->output_count ? step->outputs[0] : FI__OMITTED;
        bool gives_sizes = result != FI__OMITTED && names->all[result].last_use_as_size;
        int operands = gives_sizes ? fi__size_operands(step) : 0;
        for (int i = 0; i < step->input_count; i++) {
            if (step->inputs[i] == FI__OMITTED) continue;
            fi__name *name = &names->all[step->inputs[i]];
            if (i < operands || fi__must_know(step->row, i) || fi__is_trip_count(step, at, i))
                name->last_use_as_size = FI__MAX(name->last_use_as_size, at);
        }
    }
}

static bool fi__is_on_device(const fi__importer *im, fi__value x) {
    return x && !(x->primitive == FI__INPUT && x->as.slot < fi__state_slot(im->script, 0));
}

/* In a loop the host may have what is asked for, and should not wait for more. */
void fi__ask_for_later_sizes(const fi__importer *im, fi__binding *live, int count) {
    bool waits = false;
    for (int i = 0; i < count; i++)
        waits |=
            live[i].trim.length || (live[i].needs_readback && fi__is_on_device(im, live[i].value));
    if (!waits || fi__is_in_loop(im)) return;
    for (int i = 0, asked = 0; i < count && asked < FI__MOST_EARLY_READBACKS; i++) {
        fi__value x = live[i].value;
        if (!x || x->is_constant || live[i].trim.length || x->has_formulas ||
            !fi__may_hold_sizes(x))
            continue;
        if (im->script->names->all[live[i].name].last_use_as_size <= im->position) continue;
        live[i].needs_readback = true;
        asked++;
    }
}
