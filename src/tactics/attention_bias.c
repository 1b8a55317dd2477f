/* A bias that flash attention computes for itself; see passes/computed_bias.c. */
#include "tactics/attention.h"

/* A weight that is read from a copy for the while, and where it lies otherwise. */
typedef struct fi__stand_in {
    fi__value weight;
    const fi__memref *original;
} fi__stand_in;

/* One that is out of range stays so. */
static fi__value fi__in_16_bits(fi__graph *g, fi__value indices) {
    indices = fi__binary(g, FI__MIN, indices, fi__scalar(g, indices->type, INT16_MAX));
    indices = fi__binary(g, FI__MAX, indices, fi__scalar(g, indices->type, INT16_MIN));
    return fi__cast(g, indices, FI_I16);
}

/* Every head reads the weights of a bias, so they should be narrow and lie along the keys. Returns
   what to copy in place of `*weight`, or NULL if that input of the map serves as it is. */
static fi__value fi__better_weight(fi__lowering *l, fi__value map, int input, fi__value *weight) {
    fi__value x = *weight = map->inputs[input], base = fi__view_base(x);
    fi__memref memref;
    if (!x->is_weight || fi__is_splat(x)) return NULL;
    if (map->primitive == FI__GATHER) {
        *weight = base;
        bool fits = fi__most(fi__dim(map->inputs[0], map->as.axis)) < INT16_MAX;
        return input && fits && fi_type_size(x->type) > 2 ? fi__in_16_bits(l->g, base) : NULL;
    }
    int last = fi__rank(x) - 1;
    bool is_turned =
        fi__surely_equal(fi__count(x), fi__count(base)) && !fi__is_unit(x, last) &&
        !(fi__find_alias(&l->memrefs, x, &memref) && fi__surely_is(memref.strides[last], 1));
    return is_turned ? x : NULL;
}

static fi__coordinates fi__bias_place(fi__program *program, const fi__attention_problem *p,
                                      fi__value bias) {
    fi__walk keys = {fi__make_shape(program->job, 1, &p->keys), 0, program->lanes, true};
    fi__coordinates place = FI__ZERO;
    fi__index head = fi__counter(program, "at.n", p->heads, FI__BEFORE_ANCHOR, false), in_run;
    fi__index run = fi__divide(program, head, p->rule->sharing[p->rule->bias], &in_run);
    fi__divide(program, run, fi__dim(bias, 0), &place.at[0]);
    place.at[1] = fi__counter(program, "at.x", p->queries, FI__BEFORE_ANCHOR, false);
    fi__index vector =
        fi__counter(program, "at.vector", fi__walk_length(&keys), FI__BEFORE_ANCHOR, false);
    place.at[2] = fi__walk_to(program, &keys, vector).at[0];
    return place;
}

/* Without `fills`, it adds no launch, and the program is only good for counting. */
static fi__expr fi__evaluate_bias(fi__lowering *l, fi__program *program,
                                  const fi__attention_problem *p, bool fills) {
    FI__ARRAY(fi__stand_in) stand_ins = FI__ZERO;
    fi__bias_parts parts = fi__parts_of_bias(l->schedule, p->node);
    FI__EACH (fi__value, map, parts.maps) {
        for (int i = 0; i < (*map)->input_count; i++) {
            fi__stand_in own = FI__ZERO;
            fi__value better = fi__better_weight(l, *map, i, &own.weight);
            if (!better) continue;
            fi__memref copy = fi__new_memref(l->job, better, better->type, fi__rank(better) - 1);
            if (fills) fi__fill(l, &copy);
            own.original = fi__memref_of(&l->memrefs, own.weight);
            fi__set_memref(&l->memrefs, own.weight, &copy);
            FI__PUSH(l->job, stand_ins, own);
        }
    }
    fi__value bias = p->node->inputs[p->rule->bias];
    fi__coordinates place = fi__bias_place(program, p, bias);
    fi__expr result = fi__evaluate(program, bias, &place, NULL);
    while (stand_ins.count--) {
        const fi__stand_in *own = &stand_ins.items[stand_ins.count];
        if (own->original) fi__set_memref(&l->memrefs, own->weight, own->original);
        else fi__table_remove(&l->memrefs.by_value, own->weight->key);
    }
    return result;
}

int fi__fetched_bias_bytes(fi__lowering *l, const fi__attention_problem *p) {
    const int lanes = 8, register_bytes = 4;
    fi__program *program = fi__program_create(&l->memrefs, lanes);
    fi__evaluate_bias(l, program, p, false);
    return register_bytes * fi__fetched_registers(program, 1) / lanes;
}

void fi__compute_bias(fi__lowering *l, fi__kernel_desc *d, const fi__attention_problem *p) {
    d->skeleton = FI__OPERAND_SKELETON;
    d->operand = fi__evaluate_bias(l, d->program, p, true);
}
