/* Spilling. A checkpoint lists every live name, so many tensors that outlive many segments would
   take quadratic time. Such a tensor is instead recorded once, in a table that the run keeps, and
   reloaded by the step that reads it. In a checkpoint, the sum of their keys stands for them. */
#include "import/importer.h"

enum { FI__SHORTEST_SPILL = 64 }; /* in steps; what dies sooner shares its slot with others */

/* Whether no loop that is under way will define it again, and it is still needed much later. */
static bool fi__is_long_lived(const fi__importer *im, const fi__name *name) {
    if (name->initializer || name->last_use - im->position < FI__SHORTEST_SPILL) return false;
    for (const fi__onnx_loop *loop = im->script->steps[im->position].loop; loop; loop = loop->outer)
        if (name->producer >= loop->test - 1) return false;
    return true;
}

/* A slot that nothing will overwrite: that of an input or of another spill, or else the name's. */
static int fi__lasting_slot(fi__importer *im, int name, fi__value x) {
    const fi__script *script = im->script;
    if (x->primitive == FI__INPUT &&
        (x->as.slot < fi__input_slot_count(script) || x->as.slot >= script->first_spill_slot))
        return x->as.slot;
    int slot = script->first_spill_slot + name - script->names->first_input;
    fi__add_output(im->g, x, slot);
    return slot;
}

bool fi__try_spill(fi__importer *im, const fi__binding *binding, fi__continuation *continuation) {
    fi__value x = binding->value;
    if (!x || binding->trim.length || binding->needs_readback ||
        !fi__is_long_lived(im, &im->script->names->all[binding->name]))
        return false;
    fi__spill spill = {binding->name, -1, x->type, x->shape, false, x->is_weight, {0}, 0};
    if (x->is_constant) {
        if (fi__count(x) && (x->primitive != FI__CONSTANT || fi__count(x) > FI_MAX_RANK))
            return false;
        if (fi__count(x)) memcpy(spill.elements, x->data, fi__bytes(x));
        spill.shape_dependent = binding->shape_dependent;
    } else {
        spill.slot = fi__lasting_slot(im, binding->name, x);
    }
    int facts[] = {spill.name, spill.slot, spill.type, spill.shape_dependent, spill.is_weight};
    spill.key = fi__mix_bytes(0, facts, sizeof facts);
    spill.key = fi__mix_bytes(spill.key, x->shape.dims, (size_t)fi__rank(x) * sizeof(int64_t));
    spill.key = fi__mix_bytes(spill.key, spill.elements, sizeof spill.elements);
    im->spilled_key += spill.key;
    FI__PUSH(im->job, continuation->spills, spill);
    return true;
}

void fi__reload(fi__importer *im, int name) {
    if (!im->spilled_key || fi__item_at(&im->bindings, name)) return;
    const fi__spill *spill = (const fi__spill *)fi__item_at(&im->run->spills, name);
    if (!spill) return;
    fi__graph *g = im->g;
    g->shape_dependent = spill->slot < 0 && !spill->is_weight;
    fi__value x = spill->slot < 0 ? fi__literal(g, spill->type, &spill->shape, spill->elements)
                                  : fi__slot_value(g, spill->slot, spill->type, &spill->shape);
    g->shape_dependent = false;
    im->spilled_key -= spill->key;
    fi__define(im, name, fi__of_tensor(x, spill->shape_dependent));
}
