/* Spilling. A checkpoint lists every live name, so many tensors that outlive many segments would
   take quadratic time. Such a tensor is instead recorded once, in a table that the run keeps, and
   reloaded by the step that reads it. In a checkpoint, the sum of their keys stands for them.

   A record holds no formula, which would mean nothing in a later segment. The few sizes that may
   vary go from checkpoint to checkpoint, and a record gives their places there. */
#include "import/importer.h"

#include "reference/reference.h"

enum {
    FI__SHORTEST_SPILL = 64,    /* in steps; what dies sooner shares its slot with others */
    FI__MOST_SPILLED_SIZES = 64 /* any more are pinned */
};

/* ---- Sizes ---- */

/* That which holds `size` already, or else the first that is free, which may lie past the end. */
static int fi__place_for_size(const fi__spilled *spilled, fi__size size) {
    int free_place = spilled->sizes.count;
    for (int place = free_place - 1; place >= 0; place--) {
        const fi__spilled_size *held = &spilled->sizes.items[place];
        if (!held->holders) free_place = place;
        else if (fi__surely_equal(held->size, size)) return place;
    }
    return free_place;
}

static fi__spilled_number fi__spill_size(fi__importer *im, fi__size size) {
    fi__spilled_number number = FI__ZERO;
    int place = fi__is_fixed(size) ? -1 : fi__place_for_size(&im->spilled, size);
    if (place < 0 || place == FI__MOST_SPILLED_SIZES) {
        number.value = fi__pin(size);
        return number;
    }
    fi__spilled_size fresh = FI__ZERO;
    if (place == im->spilled.sizes.count) FI__PUSH(im->job, im->spilled.sizes, fresh);
    im->spilled.sizes.items[place].size = size;
    im->spilled.sizes.items[place].holders++;
    number.place = place + 1;
    return number;
}

static fi__size fi__reload_size(fi__importer *im, fi__spilled_number number) {
    if (!number.place) return fi__fixed(number.value);
    fi__spilled_size *held = &im->spilled.sizes.items[number.place - 1];
    fi__size size = held->size;
    if (!--held->holders) held->size = fi__fixed(0);
    return size;
}

/* ---- Tensors ---- */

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

static fi__key fi__key_of_spill(const fi__spill *spill) {
    return fi__mix_bytes(0, spill, sizeof *spill); /* it has no padding */
}

/* The bits of a constant that a record has room for, and else NULL. */
static const fi__size *fi__spillable_elements(fi__importer *im, fi__value x) {
    if (x->primitive == FI__CONSTANT && fi__actual_count(x) <= FI_MAX_RANK)
        return fi__evaluate_sizes(im->job, x);
    return x->is_symbolic ? fi__short_elements(im, x) : NULL;
}

bool fi__try_spill(fi__importer *im, const fi__binding *binding, fi__continuation *continuation) {
    fi__value x = binding->value;
    if (!x || binding->trim.length || binding->needs_readback ||
        !fi__is_long_lived(im, &im->script->names->all[binding->name]))
        return false;
    fi__spill spill = {binding->name, -1, x->type, fi__rank(x), {FI__ZERO}, {FI__ZERO}};
    if (!x->is_constant) {
        spill.slot = fi__lasting_slot(im, binding->name, x);
    } else if (!fi__is_empty(x)) {
        const fi__size *elements = fi__spillable_elements(im, x);
        if (!elements) return false;
        for (int i = 0; i < fi__actual_count(x); i++)
            spill.elements[i] = fi__spill_size(im, elements[i]);
    }
    for (int axis = 0; axis < spill.rank; axis++)
        spill.dims[axis] = fi__spill_size(im, fi__dim(x, axis));
    im->spilled.key += fi__key_of_spill(&spill);
    FI__PUSH(im->job, continuation->spills, spill);
    return true;
}

void fi__reload(fi__importer *im, int name) {
    if (!im->spilled.key || fi__item_at(&im->bindings, name)) return;
    const fi__spill *spill = (const fi__spill *)fi__item_at(&im->run->spills, name);
    if (!spill) return;
    fi__shape shape = {spill->rank, {FI__ZERO}};
    fi__size elements[FI_MAX_RANK];
    for (int i = 0; i < FI_MAX_RANK; i++) {
        shape.dims[i] = fi__reload_size(im, spill->dims[i]);
        elements[i] = fi__reload_size(im, spill->elements[i]);
    }
    fi__value x = spill->slot < 0 ? fi__formula_list(im->g, spill->type, &shape, elements)
                                  : fi__slot_value(im->g, spill->slot, spill->type, &shape);
    im->spilled.key -= fi__key_of_spill(spill);
    fi__define(im, name, fi__of_tensor(x));
}
