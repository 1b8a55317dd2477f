/* Evaluates constants while planning, at a cost that is bounded and is paid at most twice. */
#include "reference/reference.h"

#include "reference/primitives.h"

enum {
    FI__MOST_FOLDING_STEPS = 1 << 26, /* for one value */
    /* A larger step on the way to a value is remembered only when it is needed a second time. */
    FI__MOST_REMEMBERED_ELEMENTS = 64
};

/* Roughly: the elements that it reads and writes, and the rounds of its inner loops. */
static double fi__reference_steps(fi__value node) {
    double count = (double)fi__count(node), steps = count;
    fi__value *in = node->inputs;
    for (int i = 0; i < node->input_count; i++) steps += (double)fi__count(in[i]);
    switch (node->primitive) {
    case FI__MATMUL:
    case FI__CONV: return steps + fi__multiply_adds(node);
    case FI__RECURRENCE: return steps + (double)fi__count(in[0]) * (double)fi__dim(node, 3);
    case FI__SUPPRESS: return steps + count * (double)fi__dim(in[FI__CANDIDATES], 1);
    case FI__REGIONS: return steps + count * (double)fi__span(&in[FI__PIXELS]->shape, 1, 3);
    default: return steps;
    }
}

static bool fi__has_elements(fi__value node, const void *unused) {
    (void)unused;
    return node->primitive == FI__CONSTANT || node->data;
}

const void *fi__evaluate_constant(fi__job *job, fi__value value) {
    if (fi__has_elements(value, NULL)) return value->data;
    fi__values nodes = fi__dependencies(job, value, fi__has_elements, NULL);
    double steps = 0;
    FI__EACH (fi__value, node, nodes) {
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
                             fi__count(*node) <= FI__MOST_REMEMBERED_ELEMENTS;
        (*node)->was_folded = true;
        if (is_remembered) continue;
        fi__release_block(job->options, &job->scratch, (void *)(*node)->data);
        (*node)->data = NULL;
    }
    return value->data;
}
