/* The importer's symbol table: what each name stands for, and how its values become known. */
#include "import/importer.h"

#include "base/snapshot.h"
#include "reference/reference.h"

/* ---- Names ---- */

fi__binding *fi__binding_of(fi__importer *im, int name) {
    fi__binding *binding = FI__TOUCH(im->job, fi__binding, im->bindings, name);
    binding->name = name;
    return binding;
}

fi__binding fi__look_up(fi__importer *im, int name) {
    const onnx_tensor *initializer = im->script->names->all[name].initializer;
    if (!initializer || fi__item_at(&im->bindings, name)) return *fi__binding_of(im, name);
    return fi__of_tensor(fi__tensor_constant(im->g, initializer));
}

const char *fi__kind_text(fi__kind kind) {
    return kind == FI__TENSOR     ? "a tensor"
           : kind == FI__SEQUENCE ? "a sequence"
                                  : "an empty optional";
}

fi__binding fi__look_up_as(fi__importer *im, int name, fi__kind kind) {
    fi__binding binding = fi__look_up(im, name);
    if (binding.kind != kind)
        fi__fail(im->job, FI_ERROR_MODEL, "\"%s\" is %s, not %s", im->script->names->all[name].text,
                 fi__kind_text(binding.kind), fi__kind_text(kind));
    return binding;
}

void fi__define(fi__importer *im, int name, fi__binding binding) {
    binding.name = name;
    if (name != FI__OMITTED) *fi__binding_of(im, name) = binding;
}

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {fi__fixed(2)}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, pair.dims[0]));
}

/* ---- Arithmetic on sizes ---- */

const fi__size *fi__short_elements(fi__importer *im, fi__value x) {
    if (!x->is_constant || !fi__is_fixed(fi__count(x))) return NULL;
    if (fi__actual_count(x) > (fi__is_float(x->type) ? 1 : FI_MAX_RANK)) return NULL;
    return fi__try_evaluate_sizes(im->job, x);
}

fi__value fi__fold_sizes(fi__importer *im, fi__value x) {
    if (!x->is_constant || fi__is_empty(x) || !x->is_symbolic) return x;
    const fi__size *elements = fi__short_elements(im, x);
    /* As a FORMULA, a float would no longer be known to be a fraction of sizes. */
    if (elements && fi__is_float(x->type) && !fi__is_fixed(*elements)) return x;
    return elements ? fi__formula_list(im->g, x->type, &x->shape, elements) : x;
}

/* ---- What must be known ---- */

bool fi__learn(fi__importer *im, int name) {
    fi__binding binding = fi__look_up(im, name);
    fi__value x = binding.value;
    bool is_known = !x || x->is_constant;
    FI__EACH (fi__stack, stack, binding.sequence) is_known &= !stack->append_buffer;
    if (!is_known) {
        /* Its elements may be variables, but not their number. */
        for (int axis = 0; x && axis < fi__rank(x); axis++) fi__pin(fi__dim(x, axis));
        fi__binding_of(im, name)->needs_readback = im->is_waiting = true;
    } else if (x && x->primitive == FI__CONSTANT) {
        fi__page_in(im->job, x->data, fi__actual_bytes(x));
    } else if (x && !x->is_symbolic) {
        binding.value = fi__literal(im->g, x->type, &x->shape, fi__evaluate_constant(im->job, x));
        fi__define(im, name, binding);
    }
    return is_known;
}

fi__size fi__learnt_size(fi__importer *im, int name) {
    return *fi__evaluate_sizes(im->job, fi__look_up(im, name).value);
}

/* A length that follows from sizes, but by no formula, is read back as any other is. */
void fi__apply_trim(fi__importer *im, fi__binding *binding) {
    fi__trim trim = binding->trim;
    if (!trim.length || !trim.length->is_constant) return;
    if (trim.length->is_symbolic && !fi__short_elements(im, trim.length)) return;
    fi__size length = *fi__evaluate_sizes(im->job, trim.length);
    /* No run gives such a length, but fi_prepare tries it, and takes this as a refusal. */
    if (fi__guard_below(length, 0) || fi__guard_less(fi__dim(binding->value, trim.axis), length))
        fi__fail(im->job, FI_ERROR_MODEL, "a computed length of %lld does not fit %s",
                 (long long)length.value, fi__shape_text(im->job, &binding->value->shape));
    binding->value = fi__slice(im->g, binding->value, trim.axis, fi__fixed(0), length, 1);
    binding->trim.length = NULL;
}
