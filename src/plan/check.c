/* The checking mode. A missing guard or formula would be a silently wrong result, so tests compare
   what a plan gives at new sizes with a plan that was made for those. */
#include "plan/plan.h"

typedef struct fi__comparison {
    fi__job *job;
    const int64_t *values; /* of the old plan */
    const char *subject;
} fi__comparison;

static void fi__expect(const fi__comparison *c, bool holds, const char *what) {
    if (!holds)
        fi__fail(c->job, FI_ERROR_INTERNAL, "planning again gives other %s for %s", what,
                 c->subject);
}

static void fi__expect_size(const fi__comparison *c, fi__size old, fi__size fresh) {
    int64_t value = fi__value_in(c->values, old);
    if (value != fresh.value)
        fi__fail(c->job, FI_ERROR_INTERNAL, "planning again gives %lld for %s, where %s is %lld",
                 (long long)fresh.value, c->subject, fi__formula_text(c->job, old),
                 (long long)value);
}

/* These two leave out the sizes. */
static bool fi__are_alike_products(const fi__gemm *a, const fi__gemm *b) {
    if (!a || !b) return a == b;
    for (int i = 0; i < FI__COUNT(a->layouts); i++)
        if (a->layouts[i].is_transposed != b->layouts[i].is_transposed ||
            a->layouts[i].alignment != b->layouts[i].alignment)
            return false;
    return a->operand_type == b->operand_type && a->result_type == b->result_type &&
           a->allows_tf32 == b->allows_tf32 && a->has_addend == b->has_addend &&
           a->has_bias == b->has_bias && a->has_relu == b->has_relu && a->choice == b->choice;
}

static bool fi__are_alike_maps(const fi__tensor_map *a, const fi__tensor_map *b) {
    return a->type == b->type && a->gathers_taps == b->gathers_taps &&
           !memcmp(a->box, b->box, sizeof a->box) && !memcmp(a->steps, b->steps, sizeof a->steps);
}

static void fi__compare_launches(const fi__comparison *c, fi__launch *old, fi__launch *fresh) {
    fi__expect(c, old->kernel == fresh->kernel && old->cluster == fresh->cluster, "kernels");
    fi__expect(c, fi__are_alike_products(old->gemm, fresh->gemm), "cuBLASLt calls");
    /* A kernel has a fixed number of them. */
    for (int i = 0; i < old->maps.count; i++)
        fi__expect(c, fi__are_alike_maps(&old->maps.items[i], &fresh->maps.items[i]),
                   "tensor maps");
    fi__expect(c,
               old->argument_bytes == fresh->argument_bytes &&
                   !memcmp(old->arguments, fresh->arguments, old->argument_bytes),
               "fixed arguments");
    fi__size_places olds = fi__sizes_in_launch(c->job, old),
                    freshes = fi__sizes_in_launch(c->job, fresh);
    fi__expect(c, olds.count == freshes.count && old->references.count == fresh->references.count,
               "kinds of argument");
    for (int i = 0; i < olds.count; i++) fi__expect_size(c, *olds.items[i], *freshes.items[i]);
    for (int i = 0; i < old->references.count; i++)
        fi__expect(c, old->references.items[i].base == fresh->references.items[i].base, "buffers");
}

void fi__compare_plans(fi__job *job, const fi__plan *old, const int64_t *values,
                       const fi__plan *fresh) {
    fi__comparison c = {job, values, "a segment"};
    fi__expect(&c, old->launches.count == fresh->launches.count, "launches");
    fi__expect(&c, old->results.count == fresh->results.count, "results");
    fi__expect(&c, !old->continuation == !fresh->continuation, "segments");
    for (int at = 0; at < old->launches.count; at++) {
        c.subject = fi__format(job, "launch %d (%s)", at,
                               fi__node_list(job, old->planner->script, &old->nodes[at]));
        fi__compare_launches(&c, &old->launches.items[at], &fresh->launches.items[at]);
    }
    c.subject = "a result's shape";
    for (int at = 0; at < old->results.count; at++)
        for (int axis = 0; axis < FI_MAX_RANK; axis++)
            fi__expect_size(&c, old->results.items[at].shape.dims[axis],
                            fresh->results.items[at].shape.dims[axis]);
    c.subject = "the arena";
    fi__expect_size(&c, old->arena_bytes, fresh->arena_bytes);
    if (!old->continuation) return;
    const fi__sizes *carried = &old->continuation->carried;
    c.subject = "the next segment";
    fi__expect(&c, old->continuation->key == fresh->continuation->key, "checkpoints");
    for (int i = 0; i < carried->count; i++)
        fi__expect_size(&c, carried->items[i], fresh->continuation->carried.items[i]);
}
