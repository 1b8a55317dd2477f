/* Prefix sums and products: the host's side of src/kernels/scan.cuh. */
#include "tactics/tactics.h"

#include <math.h>

/* How the work is dealt out to teams. */
typedef struct fi__scan_shape {
    fi__size rows, length, width;
    int lanes, depth;    /* a thread loads `depth` vectors at once */
    int across, members; /* a team's threads across the width, and down the length */
    fi__size strips;     /* teams across the width */
    fi__size steps;      /* down the length, */
    int64_t chunks;      /* in this many parts, of which the last may be empty */
} fi__scan_shape;

static fi__size fi__scan_blocks(const fi__scan_shape *s) {
    fi__size teams = fi__size_times(fi__size_mul(s->rows, s->strips), s->chunks);
    return fi__size_ceil_over(teams, FI__BLOCK_THREADS / (s->across * s->members));
}

static fi__size fi__scan_tiles(const fi__scan_shape *s) {
    return fi__size_ceil_over(s->steps, (int64_t)s->members * s->depth);
}

/* Teams grow until a warp reads one stretch of memory, and then until the GPU is full. */
static bool fi__wants_larger_teams(const fi__scan_shape *s, int64_t processors) {
    int threads = s->across * s->members;
    return threads < FI__BLOCK_THREADS && fi__guess(fi__scan_tiles(s)) > 1 &&
           ((fi__guess(s->strips) == 1 && threads < 32) ||
            fi__guess(fi__scan_blocks(s)) < 8 * processors);
}

/* Chunks cost a second read and a launch. Their totals must stay small beside one chunk. */
static int64_t fi__scan_chunks(const fi__scan_shape *s, int64_t processors) {
    int64_t blocks = fi__guess(fi__scan_blocks(s)), tiles = fi__guess(fi__scan_tiles(s));
    if (blocks >= 2 * processors || tiles <= 4) return 1;
    int64_t most =
        FI__MIN(16 * processors / blocks, (int64_t)sqrt((double)fi__guess(s->length) / 4));
    return fi__ceil_div(tiles, fi__ceil_div(tiles, most));
}

static fi__scan_shape fi__shape_scan(const fi__lowering *l, fi__value scan, fi_type type) {
    const int widest_team = 8; /* vectors, which make a cache line */
    const int64_t processors = l->card->multiprocessors;
    fi__scan_shape s = FI__ZERO;
    s.rows = fi__span(&scan->shape, 0, scan->as.scan.axis);
    s.steps = s.length = fi__dim(scan, scan->as.scan.axis);
    s.width = fi__span(&scan->shape, scan->as.scan.axis + 1, fi__rank(scan));
    s.lanes = fi__lanes_for(type);
    s.depth = fi_type_size(type) == 4 ? 4 : 2;
    s.chunks = s.across = s.members = 1;
    /* A row may start in the last lane of a vector. */
    int slack = fi__surely_multiple(s.length, fi__fixed(s.lanes)) ? 0 : s.lanes - 1;
    if (fi__surely_is(s.width, 1))
        s.steps = fi__size_ceil_over(fi__size_plus(s.length, slack), s.lanes);
    while (s.across < widest_team && (int64_t)s.across * s.lanes < fi__most(s.width)) s.across *= 2;
    s.strips = fi__size_ceil_over(s.width, (int64_t)s.across * s.lanes);
    while (fi__wants_larger_teams(&s, processors)) s.members *= 2;
    s.chunks = fi__scan_chunks(&s, processors);
    return s;
}

/* Integers wrap, so they are summed as unsigned. */
static fi_type fi__scan_sum_type(fi_type type, bool is_long) {
    bool is_wide = fi_type_size(type) == 8;
    if (fi__is_float(type)) return is_wide || is_long ? FI_F64 : FI_F32;
    return is_wide ? FI_U64 : FI_U32;
}

void fi__lower_scan(fi__lowering *l, const fi__group *group) {
    fi__value scan = group->anchor, x = scan->inputs[0];
    const fi__origin *origin = scan->origin;
    fi__memref input = fi__dense_operand(l, x, FI_NO_TYPE, &origin);
    const fi__memref *output = fi__destination(l, scan);
    fi__scan_shape s = fi__shape_scan(l, scan, input.type);
    /* The product of a stretch may overflow float32 although no running product does. */
    bool multiplies = scan->as.scan.op == FI__MUL;
    fi_type sum = fi__scan_sum_type(x->type, multiplies), carry = fi__scan_sum_type(x->type, true);
    fi__memref totals = fi__scratch_memref(
        l, scan,
        fi__size_times(fi__size_mul(s.rows, s.width), s.chunks * (int64_t)fi_type_size(carry)));
    fi__size chunk_tiles = fi__size_ceil_over(fi__scan_tiles(&s), s.chunks);
    bool is_contiguous = fi__surely_is(s.width, 1);

    for (int only_totals = s.chunks > 1; only_totals >= 0; only_totals--) {
        fi__kernel_desc d = fi__plain_desc(l, "scan", s.lanes, origin);
        d.program->is_wide = true;
        fi__set_type(&d, "Input", input.type);
        fi__set_type(&d, "Output", output->type);
        fi__set_type(&d, "Sum", sum);
        fi__set_type(&d, "Carry", carry);
        fi__set(&d, "THREADS", FI__BLOCK_THREADS);
        fi__set(&d, "DEPTH", s.depth);
        fi__set(&d, "IS_CONTIGUOUS", is_contiguous);
        fi__set(&d, "MULTIPLIES", multiplies);
        fi__set(&d, "ONLY_TOTALS", only_totals);
        fi__pass_pointer(&d, "input", &input);
        /* A launch names only the buffers that it uses, so that no other takes up memory. */
        fi__pass_output(&d, "output", only_totals ? &totals : output);
        fi__pass_pointer(&d, "totals", s.chunks > 1 ? &totals : &input);
        fi__pass_long(&d, "rows", s.rows);
        fi__pass_long(&d, "length", s.length);
        fi__pass_long(&d, "width", s.width);
        fi__pass_long(&d, "strips", s.strips);
        fi__pass_long(&d, "chunks", fi__fixed(s.chunks));
        fi__pass_long(&d, "chunk_steps", fi__size_times(chunk_tiles, (int64_t)s.members * s.depth));
        fi__pass_fixed(&d, "members", s.members);
        fi__launch *launch =
            fi__add_kernel(l, &d, only_totals ? "scan.totals" : "scan", fi__scan_blocks(&s));
        fi__count_flops(l, &launch->work, scan, 1);
        launch->threads[0] = fi__fixed(s.across);
        launch->threads[1] = fi__fixed(FI__BLOCK_THREADS / s.across);
        int sums = FI__BLOCK_THREADS * s.depth * (is_contiguous ? 1 : s.lanes);
        launch->shared_bytes = fi__fixed(sums * (int64_t)fi_type_size(sum));
    }
}
