#include "reference/node.h"

#include <math.h>
#include <stdlib.h>

/* ---- ORDER ---- */

typedef struct fi__sorted_element {
    fi__value order; /* qsort passes no context */
    fi__number value;
    int64_t position;
} fi__sorted_element;

static bool fi__ranks_below(fi_type type, fi__number a, fi__number b) {
    if (fi__is_float(type) && isnan(b.real)) return !isnan(a.real);
    fi__number operands[] = {a, b};
    return fi__apply_op(FI__LESS, type, operands).integer != 0;
}

static int fi__compare_elements(const void *left, const void *right) {
    const fi__sorted_element *a = (const fi__sorted_element *)left;
    const fi__sorted_element *b = (const fi__sorted_element *)right;
    fi_type type = a->order->inputs[0]->type;
    int sign =
        fi__ranks_below(type, b->value, a->value) - fi__ranks_below(type, a->value, b->value);
    if (sign) return a->order->as.descends ? -sign : sign;
    return (a->position > b->position) - (a->position < b->position);
}

void fi__reference_order(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[0];
    int64_t length = fi__actual_dim(x, 1), wanted = fi__actual_dim(node, 1),
            *positions = (int64_t *)out;
    fi__sorted_element *elements = (fi__sorted_element *)fi__allocate_block(
        job, &job->scratch, (size_t)length * sizeof *elements);
    for (int64_t row = 0; row < fi__actual_dim(x, 0); row++) {
        for (int64_t i = 0; i < length; i++) {
            fi__sorted_element element = {node, fi__read_number(x->type, in[0], row * length + i),
                                          i};
            elements[i] = element;
        }
        qsort(elements, (size_t)length, sizeof *elements, fi__compare_elements);
        for (int64_t i = 0; i < wanted; i++) positions[row * wanted + i] = elements[i].position;
    }
    fi__release_block(job->options, &job->scratch, elements);
}

/* ---- SUPPRESS, in float32 throughout: rounding decides a ratio at the threshold ---- */

typedef struct fi__corners {
    float low[2], high[2];
} fi__corners;

static fi__corners fi__read_corners(const void *boxes, int64_t index) {
    fi__corners box;
    memcpy(&box, (const char *)boxes + (size_t)index * sizeof box, sizeof box);
    return box;
}

static float fi__box_area(fi__corners box) {
    return (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
}

static bool fi__boxes_overlap(fi__corners a, fi__corners b, float most) {
    fi__corners common = {{fmaxf(a.low[0], b.low[0]), fmaxf(a.low[1], b.low[1])},
                          {fminf(a.high[0], b.high[0]), fminf(a.high[1], b.high[1])}};
    float shared = fi__box_area(common);
    return common.high[0] > common.low[0] && shared > 0 &&
           shared / (fi__box_area(a) + fi__box_area(b) - shared) > most;
}

static int64_t fi__box_class(fi__value suppress, const void *const *in, int64_t box) {
    if (!fi__rank(suppress->inputs[FI__BOX_CLASSES])) return 0;
    return fi__read_number(FI_I32, in[FI__BOX_CLASSES], box).integer;
}

void fi__reference_suppress(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    fi__value boxes = node->inputs[FI__BOXES];
    int64_t rows = fi__actual_dim(node, 0), most = fi__actual_dim(node, 1),
            length = fi__actual_dim(boxes, 1);
    float most_overlap = (float)fi__read_number(FI_F32, in[FI__MOST_OVERLAP], 0).real;
    for (int64_t row = 0; row < rows; row++) {
        int64_t first_box = row / (rows / fi__actual_dim(boxes, 0)) * length;
        int64_t candidates = fi__read_number(FI_I32, in[FI__CANDIDATE_COUNT], row).integer;
        int64_t *kept = (int64_t *)out + row * most, count = 0;
        for (int64_t i = 0; i < candidates && count < most; i++) {
            int64_t candidate =
                fi__read_number(FI_I64, in[FI__CANDIDATES], row * length + i).integer;
            fi__corners box = fi__read_corners(in[FI__BOXES], first_box + candidate);
            int64_t own_class = fi__box_class(node, in, first_box + candidate);
            bool is_free = true;
            for (int64_t k = 0; is_free && k < count; k++)
                is_free =
                    fi__box_class(node, in, first_box + kept[k]) != own_class ||
                    !fi__boxes_overlap(box, fi__read_corners(in[FI__BOXES], first_box + kept[k]),
                                       most_overlap);
            if (is_free) kept[count++] = candidate;
        }
        while (count < most) kept[count++] = -1;
    }
}
