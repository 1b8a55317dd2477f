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
    /* It is a weight, whatever the step that reads it builds on. */
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = false;
    fi__value weight = fi__tensor_constant(im->g, initializer);
    im->g->shape_dependent = shape_dependent;
    return fi__of_tensor(weight, false);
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

bool fi__varies(const fi__importer *im, const fi__binding *binding) {
    fi__value x = binding->value;
    if (!x) return im->shapes_vary && binding->shape_dependent;
    /* The graph takes every empty tensor for a weight, even an input. */
    return im->shapes_vary && x->is_constant &&
           (binding->shape_dependent || !x->is_weight || !fi__count(x));
}

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {2}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, 2));
}

/* ---- What must be known ---- */

fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies) {
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = varies;
    fi__value literal = fi__literal(im->g, x->type, &x->shape, data);
    im->g->shape_dependent = shape_dependent;
    return literal;
}

bool fi__learn(fi__importer *im, int name) {
    fi__binding binding = fi__look_up(im, name);
    fi__value x = binding.value;
    bool is_known = !x || x->is_constant;
    FI__EACH (fi__stack, stack, binding.sequence) is_known &= !stack->append_buffer;
    if (!is_known) {
        fi__binding_of(im, name)->needs_readback = im->is_waiting = true;
    } else if (x && x->primitive != FI__CONSTANT) {
        binding.value =
            fi__literal_like(im, x, fi__evaluate_constant(im->job, x), binding.shape_dependent);
        fi__define(im, name, binding);
    } else if (x) {
        fi__page_in(im->job, x->data, fi__bytes(x));
    }
    return is_known;
}

void fi__apply_trim(fi__importer *im, fi__binding *binding) {
    fi__graph *g = im->g;
    fi__trim trim = binding->trim;
    int64_t length =
        fi__read_number(FI_I64, fi__evaluate_constant(im->job, trim.length), 0).integer;
    if (length < 0 || length > fi__dim(binding->value, trim.axis))
        fi__fail(im->job, FI_ERROR_INTERNAL, "a computed length of %lld does not fit %s",
                 (long long)length, fi__shape_text(im->job, &binding->value->shape));
    bool shape_dependent = g->shape_dependent;
    g->shape_dependent = binding->shape_dependent;
    binding->value = fi__slice(g, binding->value, trim.axis, 0, length, 1);
    binding->trim.length = NULL;
    g->shape_dependent = shape_dependent;
}
