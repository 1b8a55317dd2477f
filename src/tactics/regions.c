/* RoiAlign and its kind: the host's side of src/kernels/regions.cuh. */
#include "tactics/tactics.h"

void fi__lower_regions(fi__lowering *l, const fi__group *group) {
    fi__value node = group->anchor;
    static const char *const names[] = {"pixels", "images", "rows", "columns"};
    const fi__memref *output = fi__destination(l, node);
    fi__value x = node->inputs[FI__PIXELS];
    const fi__origin *origin = node->origin;
    fi__memref memrefs[FI__REGIONS_INPUTS];
    for (int i = 0; i < FI__REGIONS_INPUTS; i++)
        memrefs[i] =
            fi__dense_operand(l, node->inputs[i], i ? node->inputs[i]->type : FI_NO_TYPE, &origin);
    int lanes = fi__lanes_for(memrefs[FI__PIXELS].type);
    if (!fi__surely_multiple(fi__dim(x, 3), fi__fixed(lanes))) lanes = 1;
    fi__size items = fi__size_over(fi__count(node), lanes);

    fi__kernel_desc d = fi__plain_desc(l, "regions", lanes, origin);
    d.program->is_wide = FI__MAX(fi__most(fi__count(x)), fi__most(fi__count(node))) > INT32_MAX / 4;
    for (int i = 0; i < FI__REGIONS_INPUTS; i++) fi__pass_pointer(&d, names[i], &memrefs[i]);
    fi__pass_output(&d, "output", output);
    fi__set_type(&d, "Pixel", memrefs[FI__PIXELS].type);
    fi__set_type(&d, "Real", memrefs[FI__ROW_BINS].type);
    fi__set_type(&d, "Output", output->type);
    fi__set(&d, "POOLING", node->as.pooling);
    fi__set(&d, "MOST_CLOSE_SAMPLES", FI__MOST_CLOSE_SAMPLES);
    fi__set(&d, "THREADS", FI__BLOCK_THREADS);
    fi__pass_long(&d, "items", items);
    fi__pass_int(&d, "batch", fi__dim(x, 0));
    fi__pass_int(&d, "height", fi__dim(x, 1));
    fi__pass_int(&d, "width", fi__dim(x, 2));
    fi__pass_int(&d, "vectors", fi__size_over(fi__dim(x, 3), lanes));
    fi__pass_int(&d, "rows_in_a_box", fi__dim(node, 1));
    fi__pass_int(&d, "columns_in_a_box", fi__dim(node, 2));
    fi__launch *launch =
        fi__add_kernel(l, &d, "regions", fi__size_ceil_over(items, FI__BLOCK_THREADS));
    FI__EACH (fi__touched, operand, launch->work.operands)
        operand->is_uncertain = !operand->info.is_written;
}
