#include "reference/reference.h"

#include "base/snapshot.h"
#include "reference/node.h"

#include <time.h>

void fi__reference_into(fi__job *job, fi__value node, const void *const *in, void *out) {
#define FI__REFERENCE_ROW(name, rule, traits, operands, wide, reference, ...)                      \
    fi__reference_##reference,
    static void (*const references[])(fi__job *, fi__value, const void *const *,
                                      void *) = {FI__PRIMITIVES(FI__REFERENCE_ROW)};
    const char *outer_subject = job->subject;
    if (node->origin) job->subject = fi__first_origin(node->origin)->subject;
    /* A gather fetches only what it picks, since its table may be gigabytes long. */
    for (int i = node->primitive == FI__GATHER; i < node->input_count; i++)
        fi__page_in(job, in[i], fi__actual_bytes(node->inputs[i]));
    references[node->primitive](job, node, in, out);
    job->subject = outer_subject;
}

const void *fi__reference_node(fi__job *job, fi__value node, const void *const *in) {
    void *out = fi__allocate_block(job, &job->scratch, fi__actual_bytes(node));
    fi__reference_into(job, node, in, out);
    return out;
}

static void fi__drop_use(fi__job *job, fi__value node, int *uses, const void **tensors) {
    if (!--uses[node->id] && !fi__is_supplied(node))
        fi__release_block(job->options, &job->scratch, (void *)tensors[node->id]);
}

void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds) {
    fi__job *job = g->job;
    int *uses = fi__count_uses(g);
    const void **tensors = FI__NEW(job, const void *, g->nodes.count);
    for (int id = 0; id < g->nodes.count; id++) {
        fi__value node = g->nodes.items[id];
        if (!uses[id]) continue;
        if (fi__is_supplied(node)) {
            tensors[id] = node->primitive == FI__INPUT ? slots[node->as.slot] : node->data;
            continue;
        }
        const void **in = FI__NEW(job, const void *, node->input_count);
        for (int i = 0; i < node->input_count; i++) in[i] = tensors[node->inputs[i]->id];
        clock_t start = seconds ? clock() : 0;
        tensors[id] = fi__reference_node(job, node, in);
        if (seconds) seconds[id] += (double)(clock() - start) / CLOCKS_PER_SEC;
        for (int i = 0; i < node->input_count; i++)
            fi__drop_use(job, node->inputs[i], uses, tensors);
    }
    FI__EACH (fi__output, output, g->outputs) {
        fi__value node = output->value;
        const void *result = fi__page_in(job, tensors[node->id], fi__actual_bytes(node));
        slots[output->slot] = FI__COPY(job, &job->scratch, char, result, fi__actual_bytes(node));
        fi__drop_use(job, node, uses, tensors);
    }
}
