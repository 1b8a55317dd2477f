/* Finds the groups that could run inside the product that reads them. With few rows, each block of
   a product can compute all of its left operand in less time than a launch takes. */
#include "passes/passes.h"

/* Whether it reduces each row of the product's left operand. */
static bool fi__reduces_rows_of(fi__value reduce, fi__value left) {
    fi__value x = reduce->inputs[0];
    int first = fi__rank(x);
    while (first && (reduce->as.reduce.axes >> (first - 1) & 1 || fi__is_unit(x, first - 1)))
        first--;
    return fi__surely_equal(fi__span(&x->shape, first, fi__rank(x)), fi__dim(left, 2)) &&
           fi__surely_equal(fi__count(reduce), fi__dim(left, 1)) &&
           fi__surely_equal(fi__count(x), fi__count(left));
}

/* The stored value that is the left operand, if nothing else reads that; or NULL. */
static fi__value fi__private_operand(const fi__schedule *s, fi__value left) {
    fi__value stored = left->primitive == FI__RESHAPE && !left->is_stored ? left->inputs[0] : left;
    bool is_private = s->uses[left->id] == 1 && s->uses[stored->id] == 1;
    return is_private && stored->is_stored && !stored->is_weight ? stored : NULL;
}

static bool fi__can_be_prologue(const fi__schedule *s, const fi__group *group, fi__value left) {
    if (group->stores.count > 1 || s->placements[group->stores.items[0]->id].is_joined)
        return false;
    if (!group->anchor) return true;
    return group->reductions.count && fi__reduces_rows_of(group->anchor, left);
}

void fi__attach_prologues(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__group **producers = FI__NEW(job, fi__group *, s->graph->nodes.count);
    FI__EACH (fi__group, group, s->groups) {
        producers[group->stores.items[0]->id] = group;
        if (!group->anchor || !fi__has_few_rows(group->anchor)) continue;
        fi__value left = group->anchor->inputs[0], stored = fi__private_operand(s, left);
        fi__group *producer = stored ? producers[stored->id] : NULL;
        if (!producer || !fi__can_be_prologue(s, producer, left)) continue;
        group->prologue = FI__COPY(job, &job->scratch, fi__group, producer, 1);
        producer->stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}
