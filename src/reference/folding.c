/* Constant folding while planning, at a cost that is bounded and is paid at most twice. */
#include "reference/reference.h"

#include "reference/node.h"

enum {
    FI__MOST_FOLDING_STEPS = 1 << 26, /* for one value */
    /* A larger step on the way to a value is remembered only when it is needed a second time. */
    FI__MOST_REMEMBERED_ELEMENTS = 64
};

static double fi__times_dim(fi__value counted, fi__value x, int axis) {
    return (double)fi__actual_count(counted) * (double)fi__actual_dim(x, axis);
}

/* Roughly: the elements that it reads and writes, and the rounds of its inner loops. */
static double fi__reference_steps(fi__value x) {
    double steps = (double)fi__actual_count(x);
    for (int i = 0; i < x->input_count; i++) steps += (double)fi__actual_count(x->inputs[i]);
#define FI__ADD_STEPS(name, rule, traits, operands, wide, reference, lowering, inner_steps)        \
    if (x->primitive == FI__##name) steps += (inner_steps);
    FI__PRIMITIVES(FI__ADD_STEPS)
    return steps;
}

static bool fi__has_elements(fi__value node, const void *unused) {
    (void)unused;
    return node->primitive == FI__CONSTANT || node->data;
}

static fi__size fi__pin_in_place(void *unused, fi__size size) {
    (void)unused;
    fi__pin(size);
    return size;
}

const void *fi__fold_whole(fi__job *job, fi__value value) {
    if (fi__has_elements(value, NULL)) return value->data;
    fi__values nodes = fi__dependencies(job, value, fi__has_elements, NULL);
    double steps = 0;
    FI__EACH (fi__value, node, nodes) {
        if ((*node)->has_formulas) fi__change_sizes(*node, fi__pin_in_place, NULL);
        if ((steps += fi__reference_steps(*node)) <= FI__MOST_FOLDING_STEPS) continue;
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "a constant that it needs is too large to fold: it takes more than %d operations",
                 FI__MOST_FOLDING_STEPS);
    }
    FI__EACH (fi__value, node, nodes) {
        const void **in = FI__NEW(job, const void *, (*node)->input_count);
        for (int i = 0; i < (*node)->input_count; i++) in[i] = (*node)->inputs[i]->data;
        (*node)->data = fi__reference_node(job, *node, in);
    }
    FI__EACH (fi__value, node, nodes) {
        bool is_remembered = *node == value || (*node)->was_folded ||
                             fi__actual_count(*node) <= FI__MOST_REMEMBERED_ELEMENTS;
        (*node)->was_folded = true;
        if (is_remembered) continue;
        fi__release_block(job->options, &job->scratch, (void *)(*node)->data);
        (*node)->data = NULL;
    }
    return value->data;
}
