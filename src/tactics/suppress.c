/* Non-maximum suppression (NMS), a panel of candidates at a time. The whole GPU finds the overlaps
   of a panel, and then a block for each row sweeps through it. Memory is that of one panel's
   matrix, and a row that has run out of candidates or of room costs nothing further. */
#include "tactics/tactics.h"

enum {
    FI__SWEEP_THREADS = 1024,
    FI__MOST_PANELS = 32,
    FI__MOST_BOXES = FI__MOST_PANELS << 18 /* a panel's bits must fit in shared memory */
};

typedef struct fi__suppressor {
    fi__lowering *l;
    fi__value node;
    const fi__origin *origin;
    fi__size rows, length;
    int64_t panel;
    fi__memref inputs[FI__SUPPRESS_INPUTS], triangle, is_covered, kept_counts;
} fi__suppressor;

static fi__kernel_desc fi__panel_desc(const fi__suppressor *s, const char *name, int64_t first) {
    fi__kernel_desc d = fi__plain_desc(s->l, name, 1, s->origin);
    fi__pass_pointer(&d, "order", &s->inputs[FI__CANDIDATES]);
    fi__pass_pointer(&d, "counts", &s->inputs[FI__CANDIDATE_COUNT]);
    fi__pass_output(&d, "kept", fi__destination(s->l, s->node));
    fi__pass_output(&d, "kept_counts", &s->kept_counts);
    fi__pass_output(&d, "triangle", &s->triangle);
    fi__pass_output(&d, "is_covered", &s->is_covered);
    fi__pass_int(&d, "length", s->length);
    fi__pass_int(&d, "most", fi__dim(s->node, 1));
    fi__pass_fixed(&d, "panel", s->panel);
    fi__pass_fixed(&d, "first", first);
    return d;
}

static fi__launch *fi__add_panel_kernel(const fi__suppressor *s, fi__kernel_desc *d,
                                        const char *tactic, fi__size blocks) {
    fi__launch *launch = fi__add_kernel(s->l, d, tactic, blocks);
    FI__EACH (fi__touched, operand, launch->work.operands) operand->is_uncertain = true;
    return launch;
}

static void fi__find_overlaps(const fi__suppressor *s, int64_t first) {
    fi__size words = fi__size_times(s->rows, s->panel / 32);
    int64_t blocks_each = fi__ceil_div(4 * (int64_t)s->l->card->multiprocessors, fi__guess(words));
    fi__kernel_desc d = fi__panel_desc(s, "suppress_overlaps", first);
    fi__set(&d, "THREADS", FI__BLOCK_THREADS);
    fi__pass_pointer(&d, "boxes", &s->inputs[FI__BOXES]);
    fi__set(&d, "HAS_CLASSES", fi__rank(s->node->inputs[FI__BOX_CLASSES]) > 0);
    fi__pass_pointer(&d, "classes", &s->inputs[FI__BOX_CLASSES]);
    fi__pass_pointer(&d, "most_overlap", &s->inputs[FI__MOST_OVERLAP]);
    fi__pass_long(&d, "rows_in_batch",
                  fi__size_div(s->rows, fi__dim(s->node->inputs[FI__BOXES], 0)));
    fi__pass_fixed(&d, "sharers", blocks_each * FI__BLOCK_THREADS / 32);
    fi__add_panel_kernel(s, &d, "suppress.overlaps", fi__size_times(words, blocks_each));
}

static void fi__sweep_panel(const fi__suppressor *s, int64_t first) {
    fi__kernel_desc d = fi__panel_desc(s, "suppress_sweep", first);
    fi__set(&d, "THREADS", FI__SWEEP_THREADS);
    fi__launch *launch = fi__add_panel_kernel(s, &d, "suppress.sweep", s->rows);
    launch->threads[0] = fi__fixed(FI__SWEEP_THREADS);
    launch->shared_bytes = fi__fixed(s->panel / 8);
}

void fi__lower_suppress(fi__lowering *l, const fi__group *group) {
    fi__value suppress = group->anchor;
    fi__suppressor s = FI__ZERO;
    s.l = l;
    s.node = suppress;
    s.origin = suppress->origin;
    s.rows = fi__dim(suppress, 0);
    s.length = fi__dim(suppress->inputs[FI__BOXES], 1);
    if (fi__guard_above(s.length, FI__MOST_BOXES))
        fi__fail(l->job, FI_ERROR_UNSUPPORTED,
                 "suppression among more than %d boxes is not supported", FI__MOST_BOXES);
    int64_t longest = FI__MIN(fi__most(s.length), (int64_t)FI__MOST_BOXES);
    s.panel = FI__MIN(fi__round_up(fi__ceil_div(longest, FI__MOST_PANELS), FI__SWEEP_THREADS),
                      fi__round_up(longest, 32));
    for (int i = 0; i < FI__SUPPRESS_INPUTS; i++) {
        fi__value input = suppress->inputs[i];
        s.inputs[i] = fi__dense_operand(l, input, input->type, &s.origin);
    }
    s.triangle = fi__scratch_memref(l, suppress, fi__size_times(s.rows, s.panel * (s.panel / 8)));
    s.is_covered = fi__scratch_memref(l, suppress, fi__size_times(s.rows, s.panel));
    s.kept_counts = fi__scratch_memref(l, suppress, fi__size_times(s.rows, sizeof(int32_t)));
    for (int64_t first = 0; first < longest; first += s.panel) {
        fi__find_overlaps(&s, first);
        fi__sweep_panel(&s, first);
    }
}
