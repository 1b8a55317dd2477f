#include "reference/node.h"

#include <math.h>

/* A pixel along one axis, and its weights in the samples of a bin. Gathering them keeps a bin's
   cost to its area, however many samples it has. */
typedef struct fi__tap {
    int64_t pixel;
    double total, least, most;
} fi__tap;

typedef struct fi__bin_axis {
    FI__ARRAY(fi__tap) taps;
    double samples;
} fi__bin_axis;

/* Positions are rounded as the GPU's are, since a sample at the edge either counts or does not. */
static double fi__rounded_as(fi_type type, double x) { return type == FI_F32 ? (float)x : x; }

/* Samples come in order, so a pixel that recurs is among the last two. */
static void fi__add_tap(fi__job *job, fi__bin_axis *axis, double pixel, double weight) {
    for (int at = FI__MAX(axis->taps.count - 2, 0); at < axis->taps.count; at++) {
        fi__tap *tap = &axis->taps.items[at];
        if (tap->pixel != (int64_t)pixel) continue;
        fi__tap joined = {tap->pixel, tap->total + weight, fmin(tap->least, weight),
                          fmax(tap->most, weight)};
        *tap = joined;
        return;
    }
    fi__tap first = {(int64_t)pixel, weight, weight, weight};
    FI__PUSH(job, axis->taps, first);
}

static void fi__list_taps(fi__job *job, fi__value node, const void *const *in, int input,
                          int64_t bin, fi__bin_axis *axis) {
    fi_type type = node->inputs[input]->type;
    double size = (double)fi__actual_dim(node->inputs[FI__PIXELS], 1 + input - FI__ROW_BINS);
    double start = fi__read_number(type, in[input], 3 * bin).real;
    double length = fi__read_number(type, in[input], 3 * bin + 1).real;
    double samples = axis->samples = fi__read_number(type, in[input], 3 * bin + 2).real;
    double spacing = length / samples, first = 0, most = FI__MOST_CLOSE_SAMPLES;
    if (length > 0 && spacing >= 0.5) {
        first = fmin(fmax(floor((-2 - start) / spacing - 0.5), 0), samples - 1);
        most = (size + 3) / spacing + 3;
    }
    axis->taps.count = 0;
    int count = samples - first >= 1 ? (int)fmin(samples - first, most) : 0;
    bool is_nearest = node->as.pooling == FI__LARGEST_PIXEL;
    for (int i = 0; i < count; i++) {
        double offset =
            fi__rounded_as(type, fi__rounded_as(type, (first + i + 0.5) * length) / samples);
        double at = fi__rounded_as(type, start + offset), counts = at >= -1 && at <= size;
        at = fmin(fmax(is_nearest ? floor(at + 0.5) : at, 0), size - 1);
        double low_weight = counts * (1 - (at - floor(at)));
        fi__add_tap(job, axis, floor(at), low_weight);
        if (!is_nearest) fi__add_tap(job, axis, ceil(at), counts - low_weight);
    }
}

/* `corner` is the element of the bin's image and channel at row 0 and column 0. */
static double fi__pool_bin(fi__value node, const void *pixels, int64_t corner,
                           const fi__bin_axis *down, const fi__bin_axis *across) {
    fi__value x = node->inputs[FI__PIXELS];
    if (!down->taps.count || !across->taps.count) return 0;
    double sum = 0, largest = -INFINITY;
    FI__EACH (fi__tap, row, down->taps) {
        FI__EACH (fi__tap, column, across->taps) {
            int64_t at =
                corner + (row->pixel * fi__actual_dim(x, 2) + column->pixel) * fi__actual_dim(x, 3);
            double pixel = fi__read_number(x->type, pixels, at).real;
            double total = row->total * column->total;
            double weight = pixel < 0 ? row->least * column->least : row->most * column->most;
            double term = weight != 0 ? weight * pixel : 0;
            if (total != 0) sum += total * pixel;
            if (term > largest || isnan(term)) largest = term;
        }
    }
    return node->as.pooling == FI__MEAN_OF_SAMPLES ? sum / down->samples / across->samples
                                                   : largest;
}

void fi__reference_regions(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[FI__PIXELS];
    int64_t rows = fi__actual_dim(node, 1), columns = fi__actual_dim(node, 2),
            channels = fi__actual_dim(node, 3);
    fi__bin_axis down = FI__ZERO, across = FI__ZERO;
    for (int64_t bin = 0; bin < fi__actual_span(node, 0, 3); bin++) {
        int64_t box = bin / columns / rows;
        int64_t image = fi__read_number(FI_I32, in[FI__IMAGES], box).integer;
        fi__list_taps(job, node, in, FI__ROW_BINS, bin / columns, &down);
        fi__list_taps(job, node, in, FI__COLUMN_BINS, box * columns + bin % columns, &across);
        for (int64_t channel = 0; channel < channels; channel++) {
            int64_t corner = image * fi__actual_span(x, 1, 4) + channel;
            fi__number result = {fi__pool_bin(node, in[FI__PIXELS], corner, &down, &across)};
            fi__write_number(node->type, out, bin * channels + channel, result);
        }
    }
}
