/* The moments of a convolution's result, for an image norm. Each warp can leave the sums and the
   summed squares of its pixels, a *part*, and a run is then as many parts as hold its length. */
#include "tactics/tile.h"

enum { FI__MOMENT_REGISTERS = 16 };

static int64_t fi__pixels_in_run(const fi__group *group) {
    return fi__pin(fi__dim(fi__run_offsets(&group->moments->sums), 3));
}

bool fi__can_find_moments(const fi__group *group, const fi__planar_conv *conv, const fi__tile *tile,
                          fi__size pixel_tiles) {
    fi__size in_image = fi__span(&group->anchor->shape, 2, fi__rank(group->anchor));
    return !conv->is_padded && !fi__has_byte_operands(group->anchor) &&
           fi__spare_registers(tile) >= FI__MOMENT_REGISTERS && tile->warp_columns % 32 == 0 &&
           conv->outputs % tile->columns == 0 &&
           fi__surely_equal(fi__size_times(pixel_tiles, tile->rows), conv->pixels) &&
           fi__surely_multiple(in_image, fi__fixed(tile->rows)) &&
           fi__pixels_in_run(group) % tile->warp_rows == 0;
}

/* Rounded as the norm will read it, so that a flat image has no offset from its mean. */
fi__expr fi__measured_element(fi__lowering *l, fi__program *p, const fi__group *group,
                              const fi__coordinates *place) {
    fi__value x = group->moments->image;
    fi_type stored = fi__destination(l, x)->type;
    return fi__compute(p, FI__CAST, stored, fi__evaluate(p, x, place, NULL), NULL, NULL);
}

/* [images, channels, runs, parts of a run]; the squares follow each part's sums. */
fi__memref fi__moment_parts(fi__lowering *l, const fi__group *group, int part_pixels) {
    const fi__size *dims = fi__run_offsets(&group->moments->sums)->shape.dims;
    fi__size part = fi__size_times(dims[1], 2);
    fi__size run = fi__size_times(part, fi__pixels_in_run(group) / part_pixels);
    const fi__size strides[] = {fi__size_mul(run, dims[2]), fi__fixed(1), run, part};
    fi__size count = fi__size_mul(dims[0], strides[0]);
    fi__memref parts = fi__scratch_memref(l, group->anchor, fi__in_bytes(count, FI_F32));
    parts.type = FI_F32;
    parts.inner = 1;
    parts.owns_padding = false;
    parts.reach = fi__actual(count);
    memcpy(parts.strides, strides, sizeof strides);
    return parts;
}

static fi__expr fi__with_floats(fi__program *p, fi__op op, fi__expr a, fi__expr b) {
    return fi__compute(p, op, FI_F32, a, b, NULL);
}

/* Measures a part's sum and squares from `first` and not from 0, as its run is. Rounding must not
   make the spread about its own mean negative. */
static void fi__move_part(fi__lowering *l, fi__program *p, fi__expr first, int pixels,
                          fi__expr *sum, fi__expr *squares) {
    const fi__coordinates none = FI__ZERO;
    fi__expr count = fi__evaluate(p, fi__scalar(l->g, FI_F32, pixels), &none, NULL);
    fi__expr share = fi__evaluate(p, fi__scalar(l->g, FI_F32, 1.0 / pixels), &none, NULL);
    fi__expr zero = fi__evaluate(p, fi__scalar(l->g, FI_F32, 0), &none, NULL);
    fi__expr mean = fi__with_floats(p, FI__MUL, *sum, share);
    fi__expr spread =
        fi__with_floats(p, FI__SUB, *squares, fi__with_floats(p, FI__MUL, *sum, mean));
    spread = fi__with_floats(p, FI__MAX, spread, zero);
    fi__expr offset = fi__with_floats(p, FI__SUB, mean, first);
    *sum = fi__with_floats(p, FI__MUL, offset, count);
    *squares = fi__with_floats(p, FI__ADD, spread, fi__with_floats(p, FI__MUL, *sum, offset));
}

static void fi__add_up_parts(fi__lowering *l, const fi__group *group, const fi__memref *parts,
                             int part_pixels) {
    const fi__group *sums = &group->moments->sums;
    const int64_t count = fi__pixels_in_run(group) / part_pixels;
    const fi__shape steps = fi__fixed_shape(l->job, 1, &count);
    fi__loop loop = fi__begin_loop(l, sums, 1, fi__lanes_for(FI_F32), &steps);
    fi__program *p = loop.desc.program;
    fi__expr first = fi__evaluate(p, fi__run_offsets(sums)->inputs[1], &loop.place, NULL);
    fi__coordinates place = loop.place;
    place.at[3] = loop.step;
    fi__expr sum = fi__load(p, parts, &place, NULL);
    place.at[1] = fi__offset_by(place.at[1], fi__dim(group->anchor, 1));
    fi__expr squares = fi__load(p, parts, &place, NULL);
    fi__move_part(l, p, first, part_pixels, &sum, &squares);
    /* The anchor is the first of the two. */
    fi__bind_anchor(p, sums->reductions.items[0],
                    fi__total(p, FI__ADD, FI_F32, squares, FI__IN_LOOP, true));
    fi__end_loop(l, sums, &loop, sum, "reduce");
}

void fi__lower_moments(fi__lowering *l, const fi__group *group, const fi__memref *parts,
                       int part_pixels) {
    fi__value x = group->moments->image;
    if (!fi__last_launch(l)->boundary) fi__last_launch(l)->boundary = group->boundary;
    fi__set_memref(&l->memrefs, x, fi__destination(l, x));
    if (parts) fi__add_up_parts(l, group, parts, part_pixels);
    else fi__lower_reduce(l, &group->moments->sums);
    fi__table_remove(&l->memrefs.by_value, x->key);
    fi__last_launch(l)->boundary = group->moments->sums.boundary;
}
