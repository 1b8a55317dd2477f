/* A merge sort that drops whatever falls behind the ranks that are wanted: one launch sorts tiles,
   and each further one merges runs. Its time does not depend on the data.

   The first K elements of a row lie in the K stretches of it whose leaders come first. So where K
   is a small part of a large input, only the leaders and then those stretches are sorted. */
#include "tactics/tactics.h"

enum {
    FI__ENTRIES_HELD = 8, /* by one thread */
    FI__LARGEST_SORTED_TILE = FI__ENTRIES_HELD * FI__BLOCK_THREADS,
    FI__MERGED_RUNS = 4,
    FI__SHORTEST_STRETCH_BITS = 2
};

typedef struct fi__merge_sort {
    fi__lowering *l;
    fi__value order;
    const fi__origin *origin;
    fi__memref input;
    fi__size rows, length, wanted;
    fi_type key;
    bool is_wide;
} fi__merge_sort;

/* Sorted runs of `kept` entries, `total` in each row. Each is what is left of `span` elements. */
typedef struct fi__sorted_runs {
    fi__memref memref;
    int64_t span;
    fi__size kept, total;
    bool is_last; /* there is surely just one, which is only positions */
} fi__sorted_runs;

static int64_t fi__entry_bytes(const fi__merge_sort *s) {
    return s->is_wide || s->key == FI_U64 ? 16 : 8;
}

/* With `count` items of so many `bytes` for each row. */
static fi__memref fi__list_by_row(const fi__merge_sort *s, fi__size count, int64_t bytes) {
    return fi__scratch_memref(s->l, s->order, fi__size_times(fi__size_mul(s->rows, count), bytes));
}

/* What is left when every `span` of `count` elements become one run. */
static fi__sorted_runs fi__runs_after(const fi__merge_sort *s, fi__size count, int64_t span,
                                      const fi__memref *result) {
    fi__sorted_runs runs = {*result, span, s->wanted, s->wanted, fi__most(count) <= span};
    if (runs.is_last) return runs;
    runs.kept = fi__size_min(s->wanted, fi__fixed(span));
    fi__size in_whole_runs = fi__size_mul(fi__size_over(count, span), runs.kept);
    fi__size in_the_rest = fi__size_min(fi__size_mod(count, fi__fixed(span)), runs.kept);
    runs.total = fi__size_add(in_whole_runs, in_the_rest);
    runs.memref = fi__list_by_row(s, runs.total, fi__entry_bytes(s));
    return runs;
}

/* ---- Arguments ---- */

static fi__kernel_desc fi__order_desc(const fi__merge_sort *s, const char *name) {
    fi__kernel_desc d = fi__plain_desc(s->l, name, 1, s->origin);
    d.program->is_wide = s->is_wide;
    fi__set_type(&d, "Key", s->key);
    fi__set(&d, "THREADS", FI__BLOCK_THREADS);
    fi__pass_size(&d, "rows", s->rows);
    return d;
}

/* The kernel reads `count` of them in each row. */
static void fi__pass_elements(fi__kernel_desc *d, const fi__merge_sort *s, fi__size count) {
    fi__memref input = s->input;
    input.reach = FI__MIN(input.reach, fi__actual(s->rows) * fi__actual(count));
    fi__set_type(d, "Input", input.type);
    fi__pass_pointer(d, "input", &input);
    fi__pass_size(d, "length", s->length);
    fi__pass_size(d, "row_stride", s->input.strides[0]);
    fi__pass_size(d, "stride", s->input.strides[1]);
    fi__pass_fixed(d, "descends", s->order->as.descends);
}

static void fi__pass_runs(fi__kernel_desc *d, const fi__sorted_runs *runs) {
    fi__pass_output(d, "output", &runs->memref);
    fi__pass_size(d, "kept", runs->kept);
    fi__pass_size(d, "total", runs->total);
    fi__pass_fixed(d, "is_last", runs->is_last);
}

/* ---- Launches ---- */

static fi__launch *fi__add_order_teams(const fi__merge_sort *s, fi__kernel_desc *d,
                                       const char *tactic, fi__size teams_in_row, int64_t members) {
    int64_t teams = FI__BLOCK_THREADS / members;
    fi__launch *launch = fi__add_kernel(
        s->l, d, tactic, fi__size_ceil_over(fi__size_mul(s->rows, teams_in_row), teams));
    launch->threads[0] = fi__fixed(members);
    launch->threads[1] = fi__fixed(teams);
    return launch;
}

static fi__memref fi__find_leaders(const fi__merge_sort *s, int stretch_bits, fi__size stretches) {
    int64_t stretch = (int64_t)1 << stretch_bits;
    int64_t members = FI__MIN(fi__ceil_div(stretch, FI__ENTRIES_HELD), 32);
    fi__memref leaders = fi__list_by_row(s, stretches, sizeof(int64_t));
    fi__kernel_desc d = fi__order_desc(s, "order_leaders");
    fi__pass_elements(&d, s, s->length);
    fi__pass_output(&d, "output", &leaders);
    fi__pass_size(&d, "stretches", stretches);
    fi__pass_fixed(&d, "stretch_bits", stretch_bits);
    fi__pass_fixed(&d, "steps", stretch / members);
    fi__add_order_teams(s, &d, "order.leaders", stretches, members);
    return leaders;
}

static fi__sorted_runs fi__merge_runs(const fi__merge_sort *s, const fi__sorted_runs *runs,
                                      fi__size count, const fi__memref *result) {
    fi__sorted_runs merged = fi__runs_after(s, count, runs->span * FI__MERGED_RUNS, result);
    int64_t first_step = 1;
    while (2 * first_step <= fi__most(runs->kept)) first_step *= 2;
    fi__kernel_desc d = fi__order_desc(s, "order_merge");
    fi__set(&d, "WAYS", FI__MERGED_RUNS);
    fi__pass_pointer(&d, "input", &runs->memref);
    fi__pass_size(&d, "count", runs->total);
    fi__pass_size(&d, "run_length", runs->kept);
    fi__pass_size(&d, "first_step", fi__fixed(first_step));
    fi__pass_runs(&d, &merged);
    fi__size entries = fi__size_mul(s->rows, runs->total);
    fi__add_kernel(s->l, &d, "order.merge", fi__size_ceil_over(entries, FI__BLOCK_THREADS));
    return merged;
}

/* Sorts `count` elements of each row: with a `list`, the stretches around its positions. */
static void fi__sort_into(const fi__merge_sort *s, const fi__memref *list, int stretch_bits,
                          fi__size count, const fi__memref *result) {
    int64_t tile = FI__ENTRIES_HELD;
    while (tile < FI__MIN(fi__most(count), (int64_t)FI__LARGEST_SORTED_TILE)) tile *= 2;
    fi__size tiles = fi__size_ceil_over(count, tile);
    fi__sorted_runs runs = fi__runs_after(s, count, tile, result);
    fi__kernel_desc d = fi__order_desc(s, "order_tiles");
    fi__set(&d, "HELD", FI__ENTRIES_HELD);
    fi__pass_elements(&d, s, count);
    fi__pass_pointer(&d, "list", list ? list : &s->input);
    fi__pass_fixed(&d, "is_listed", list != NULL);
    fi__pass_fixed(&d, "stretch_bits", stretch_bits);
    fi__pass_size(&d, "count", count);
    fi__pass_size(&d, "tiles", tiles);
    fi__pass_runs(&d, &runs);
    fi__add_order_teams(s, &d, "order.tiles", tiles, tile / FI__ENTRIES_HELD)->shared_bytes =
        fi__fixed(FI__LARGEST_SORTED_TILE * fi__entry_bytes(s));
    while (!runs.is_last) runs = fi__merge_runs(s, &runs, count, result);
}

static fi__merge_sort fi__make_sorter(fi__lowering *l, fi__value order) {
    fi__value x = order->inputs[0];
    fi__merge_sort s = FI__ZERO;
    s.l = l;
    s.order = order;
    if (!fi__find_alias(&l->memrefs, x, &s.input)) s.input = fi__materialize(l, x, x->type, 1);
    s.origin = fi__join_origins(l->job, order->origin, s.input.views);
    s.rows = fi__dim(x, 0);
    s.length = fi__dim(x, 1);
    s.wanted = fi__dim(order, 1);
    s.key = fi_type_size(s.input.type) == 8 ? FI_U64 : FI_U32;
    /* A merge adds up several positions. */
    int64_t stored = fi__most(s.input.buffer->bytes) / (int64_t)fi_type_size(s.input.type);
    s.is_wide = FI__MAX(stored, fi__most(fi__count(x))) > INT32_MAX / (2 * FI__MERGED_RUNS);
    return s;
}

/* Stretches of about sqrt(length / wanted) make the two sorts equally long. */
static int fi__stretch_bits(const fi__merge_sort *s) {
    int bits = 0;
    while (fi__guess(s->wanted) << 2 * (bits + 1) <= fi__guess(s->length) &&
           fi__most(s->wanted) << (bits + 1) <= fi__least(s->length))
        bits++;
    return bits;
}

void fi__lower_order(fi__lowering *l, const fi__group *group) {
    fi__value order = group->anchor;
    fi__merge_sort s = fi__make_sorter(l, order);
    int bits = fi__stretch_bits(&s);
    bool fills_gpu = fi__guess(fi__count(order->inputs[0])) >
                     (int64_t)l->card->multiprocessors * FI__LARGEST_SORTED_TILE;
    if (bits < FI__SHORTEST_STRETCH_BITS || !fills_gpu) {
        fi__sort_into(&s, NULL, 0, s.length, fi__destination(l, order));
        return;
    }
    fi__size stretches = fi__size_ceil_over(s.length, (int64_t)1 << bits);
    fi__memref leaders = fi__find_leaders(&s, bits, stretches),
               best = fi__list_by_row(&s, s.wanted, sizeof(int64_t));
    fi__sort_into(&s, &leaders, 0, stretches, &best);
    fi__sort_into(&s, &best, bits, fi__size_times(s.wanted, (int64_t)1 << bits),
                  fi__destination(l, order));
}
