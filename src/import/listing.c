#include "import/listing.h"

enum { FI__SPARE_UNIONS = 32 }; /* that a list may repeat, beyond one for each step of its own */

typedef FI__ARRAY(const fi__origin *) fi__origins;

typedef struct fi__lister {
    fi__job *job;
    fi__table *listed; /* from a union to the mark of the last list that took it apart */
    void *mark;
    fi__ints steps;
} fi__lister;

/* A step is listed at once, and a union waits to be taken apart. */
static void fi__meet_origin(fi__lister *l, const fi__origin *origin, fi__origins *unions) {
    if (origin->step >= 0) FI__PUSH(l->job, l->steps, origin->step);
    else FI__PUSH(l->job, *unions, origin);
}

static const void *fi__mark_of(const fi__lister *l, const fi__origin *both) {
    return fi__table_get(l->listed, fi__mix(0, (uintptr_t)both));
}

static void fi__take_apart(fi__lister *l, const fi__origin *both, fi__origins *unions) {
    fi__table_put(l->job, &l->job->scratch, l->listed, fi__mix(0, (uintptr_t)both), l->mark);
    fi__meet_origin(l, both->left, unions);
    fi__meet_origin(l, both->right, unions);
}

/* Takes apart the unions that no list has, and returns the others that it meets. */
static fi__origins fi__list_new_parts(fi__lister *l, const fi__origin *origin) {
    fi__origins pending = FI__ZERO, shared = FI__ZERO;
    fi__meet_origin(l, origin, &pending);
    while (pending.count) {
        const fi__origin *both = pending.items[--pending.count];
        if (fi__mark_of(l, both)) FI__PUSH(l->job, shared, both);
        else fi__take_apart(l, both, &pending);
    }
    return shared;
}

/* Breadth first, so that what is left out is the most remote. */
static void fi__list_shared_parts(fi__lister *l, fi__origins queue) {
    FI__EACH (const fi__origin *, part, queue) FI__PUSH(l->job, l->steps, (*part)->first->step);
    int most = l->steps.count + FI__SPARE_UNIONS;
    for (int at = 0; at < FI__MIN(queue.count, most); at++)
        if (fi__mark_of(l, queue.items[at]) != l->mark) fi__take_apart(l, queue.items[at], &queue);
}

int fi__compare_ints(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static fi__ints fi__sorted_set(fi__ints list) {
    FI__SORT(list, fi__compare_ints);
    int count = 0;
    FI__EACH (int, item, list)
        if (!count || list.items[count - 1] != *item) list.items[count++] = *item;
    list.count = count;
    return list;
}

fi__ints fi__list_steps(fi__job *job, const fi__origin *origin, fi__table *listed) {
    fi__lister l = {job, listed, FI__NEW(job, char, 1), FI__ZERO};
    if (origin) fi__list_shared_parts(&l, fi__list_new_parts(&l, origin));
    return fi__sorted_set(l.steps);
}

fi__ints fi__list_nodes(fi__job *job, const fi__script *script, const fi__origin *origin,
                        fi__table *listed) {
    fi__ints nodes = fi__list_steps(job, origin, listed);
    FI__EACH (int, item, nodes) *item = script->steps[*item].node_index;
    return fi__sorted_set(nodes);
}
