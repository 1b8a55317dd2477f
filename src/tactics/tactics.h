/* From a schedule to launches. A group may have several ways to run, its candidates; a cost model
   orders them, and the caller may overrule it. */
#ifndef FI__TACTICS_H
#define FI__TACTICS_H

#include "base/text.h"
#include "codegen/kernel_desc.h"
#include "graph/quantized.h"
#include "import/import.h"
#include "launch/launch.h"
#include "passes/passes.h"
#include "tactics/table.h"

typedef struct fi__lowering fi__lowering;
typedef struct fi__candidate fi__candidate;
typedef struct fi__choices fi__choices;

/* A row of table.h. */
typedef struct fi__tactic {
    const char *family;
    void (*propose)(fi__lowering *l, const fi__group *group, fi__choices *choices);
    unsigned primitives, features;
    const char *cost_model;
    bool uses_blas;
} fi__tactic;

/* Adds the launches that run the group. */
typedef void fi__build(fi__lowering *l, const fi__group *group, const fi__candidate *candidate);

struct fi__candidate {
    const char *name;    /* it lasts as long as the process */
    double microseconds; /* a guess */
    fi__build *build;
    const void *variant; /* for `build` */
    const fi__tactic *tactic;
    bool runs_prologue;  /* which otherwise has a launch of its own first */
    bool runs_gate;      /* and the same, last */
    bool decodes_weight; /* the same, for one that is packed */
    bool finds_moments;  /* and then also adds them up */
    bool is_unfitted;    /* its guess rests on no timing, so only the tuner may choose it */
};

struct fi__choices {
    FI__ARRAY(fi__candidate) candidates;  /* those that the rules leave */
    FI__ARRAY(fi_candidate_info) ranking; /* all of them, the cheapest first, for reports */
    const fi__candidate *chosen;
    int uses;
    bool is_forced; /* a rule chose them, so each deserves a trial */
    fi__key family; /* the same for problems that differ only in sizes that may vary */
    fi__key bucket; /* the same for problems that are alike enough to share a choice */
};

struct fi__lowering {
    fi__job *job;
    const fi__script *script;
    const fi__schedule *schedule;
    const fi__card *card;
    fi__jit *jit;
    const fi__blas *blas; /* knows which of its tactics it has refused */
    /* Those on the GPU already, by fi__storage_key; they need no launch. NULL stands for all. */
    const fi__table *weights;
    /* If set, it may change `chosen`, the cheapest candidate, and give times to `ranking`. */
    void (*choose)(void *chooser, fi__lowering *l, const fi__group *group, fi__choices *choices);
    void *chooser;

    fi__launches launches; /* the result; those that fill weights are among them */

    fi__graph *g;        /* tactics describe their own copies as further nodes */
    fi__memrefs memrefs; /* of what has been computed so far */
    fi__table destinations, choices, calls;
    fi__table node_lists; /* see fi__list_nodes */
    fi__buffer *workspace;
    fi__memref counters;   /* see fi__arrival_counters */
    fi__memref extremes;   /* see fi__place_extremes */
    bool sweeps_backwards; /* see fi__choose_direction */
};

/* Takes a zeroed lowering with the fields before `launches` set, and returns those. */
FI__LIB fi__launches fi__lower(fi__lowering *l);

/* ---- For proposing. From here on, each file calls only those above it. ---- */

static inline unsigned fi__usable_features(const fi__lowering *l) {
    return l->card->features & ~(l->job->options->portable ? (unsigned)FI__NOT_PORTABLE : 0);
}

/* `name` starts with the tactic's family. The result is valid until the next is proposed. */
static inline fi__candidate *fi__propose(fi__lowering *l, fi__choices *choices, const char *name,
                                         double microseconds, fi__build *build,
                                         const void *variant) {
    fi__candidate candidate = {name,  microseconds, build, variant, NULL,
                               false, false,        false, false,   false};
    FI__PUSH(l->job, choices->candidates, candidate);
    return &choices->candidates.items[choices->candidates.count - 1];
}

static inline const fi__candidate *fi__candidate_named(const fi__choices *choices,
                                                       const char *name) {
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (fi__equal_strings(candidate->name, name)) return candidate;
    return NULL;
}

/* That of its operands. Weights are computed once, so rounding theirs would gain nothing. */
static inline fi_type fi__matrix_type(const fi__lowering *l, fi__value anchor) {
    fi_type type = anchor->inputs[0]->type;
    return anchor->is_weight ? type : fi__operand_type(fi__precision_of(l->schedule, anchor), type);
}

/* That of its second, which can differ only in 8 bits. */
static inline fi_type fi__right_type(const fi__lowering *l, fi__value anchor) {
    return fi__has_byte_operands(anchor) ? anchor->inputs[1]->type : fi__matrix_type(l, anchor);
}

/* For a choice between kernels. A size that varies counts as long, so all its buckets take one. */
static inline bool fi__is_longer(fi__size size, int64_t length) {
    return !fi__is_fixed(size) || fi__most(size) > length;
}

/* ---- work.c. It is for reports, and so counts at the sizes that are being planned. ---- */

FI__LIB double fi__flops(fi__value node);
FI__LIB fi_operand_info fi__operand_like(fi__value value, bool is_written);
/* That of a completed descriptor: all that it is passed, and all that its program computes. */
FI__LIB fi__work fi__work_of(const fi__lowering *l, const fi__kernel_desc *desc);
FI__LIB void fi__count_flops(const fi__lowering *l, fi__work *work, fi__value node,
                             double fraction);
FI__LIB fi__touched *fi__count_operand(fi__job *job, fi__work *work, const fi__memref *memref,
                                       double elements, bool is_written);

/* ---- emit.c ---- */

/* Where a stored value is to be written. */
FI__LIB const fi__memref *fi__destination(fi__lowering *l, fi__value value);
/* Completes the descriptor. The result is valid until the next launch is added. */
FI__LIB fi__launch *fi__add_kernel(fi__lowering *l, fi__kernel_desc *desc, const char *tactic,
                                   fi__size blocks);
/* Gives a launch its shared memory, if each of its blocks can keep a multiprocessor busy. */
FI__LIB void fi__spread_blocks(const fi__lowering *l, fi__launch *launch, fi__size shared_bytes);
/* With an empty program. As it is, it suits the kernel in src/kernels/ that has this name. */
FI__LIB fi__kernel_desc fi__plain_desc(fi__lowering *l, const char *name, int lanes,
                                       const fi__origin *origin);
/* Memory that the launches of `node` hand to one another. */
FI__LIB fi__memref fi__scratch_memref(fi__lowering *l, fi__value node, fi__size bytes);
static inline fi__launch *fi__last_launch(const fi__lowering *l) {
    return &l->launches.items[l->launches.count - 1];
}

/* ---- argument_table.c ---- */

enum { FI__ARRIVAL_COUNTERS = 1024, FI__COUNTER_BYTES = FI__ARRIVAL_COUNTERS * sizeof(uint32_t) };

/* For `arrives_last` in ptx.cuh. All launches share them: the table's writer zeroes them, and each
   kernel leaves them so. */
FI__LIB const fi__memref *fi__arrival_counters(fi__lowering *l);
/* Gives all EXTREMES their destinations in one buffer, which the table's writer zeroes too. */
FI__LIB void fi__place_extremes(fi__lowering *l);
/* Moves to a table what varies in the launches that can read one, and puts its writers first. */
FI__LIB void fi__pass_through_table(fi__lowering *l);

/* ---- taps.c ---- */

/* Over the input channels of a group, and the taps. */
FI__LIB fi__walk fi__conv_steps(fi__value conv);
/* What one step adds to the result at `place`. With no `filter`, it reads the node's own. */
FI__LIB fi__expr fi__conv_term(fi__program *p, fi__value conv, const fi__memref *filter,
                               const fi__coordinates *place, fi__index step);
/* Tensor cores multiply by the zeros that pad a filter, and 0 times NaN or infinity is NaN. This is
   `sum`, the result of `conv` at `place`, or where that is NaN the sum of the true terms alone. */
FI__LIB fi__expr fi__recompute_if_nan(fi__kernel_desc *desc, fi__value conv,
                                      const fi__coordinates *place, fi__expr sum);

/* ---- map.c ---- */

/* Elements of `type` to a thread. */
static inline int fi__lanes_for(fi_type type) { return fi_type_size(type) <= 2 ? 8 : 4; }
/* Stores those of the group's values that are in step with `shape`, at `place` in it. Where
   `is_inside` fails, there is no such place. */
FI__LIB void fi__store_group(fi__lowering *l, fi__program *p, const fi__group *group,
                             const fi__shape *shape, const fi__coordinates *place,
                             fi__expr is_inside);
/* The group's `scalars`, where the counter that is named `item` is 0. */
FI__LIB void fi__store_scalars(fi__lowering *l, fi__kernel_desc *desc, const fi__group *group,
                               const char *item);
/* The group as one elementwise kernel. Its anchor, if it has one, has been computed into `sums`. */
FI__LIB void fi__lower_map(fi__lowering *l, const fi__group *group, const fi__memref *sums);
FI__LIB void fi__copy_into(fi__lowering *l, fi__value value, const fi__memref *memref);
/* Computes the value of a new memref, unless that is a weight which is on the GPU already. */
FI__LIB void fi__fill(fi__lowering *l, const fi__memref *memref);
/* Computes `value` into a new buffer: once for the model if it is a weight, else in each run. */
FI__LIB fi__memref fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner);
/* `value`, row-major and aligned for vectors: where it lies, or else a copy. It is stored as
   `type`, if that is given. The views that it is read through are added to `origin`. */
FI__LIB fi__memref fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                                     const fi__origin **origin);

/* ---- plain_weights.c. Tactics read a weight in the plain form: [outputs, depth], in the
   type in which it is multiplied. So a model holds it once, whatever its shapes. ---- */

/* Gives that form to the constants that gathers pick from, and to packed bytes, for all that read
   them. */
FI__LIB void fi__store_shared_weights(fi__lowering *l);
/* A convolution's filter as the right operand of a matmul: [1, taps and channels, outputs]. Zeros
   bring each tap to `channels`. */
FI__LIB fi__value fi__filter_as_matrix(fi__graph *g, fi__value filter, fi__size channels);
/* Such an operand, with its rows aligned for vectors: where it lies, or else a copy. One that is
   packed is decoded again in each run. */
FI__LIB fi__memref fi__plain_weight(fi__lowering *l, fi__value matrix, fi_type type);

/* ---- reduce.c ---- */

/* Of a row, the vectors that one member of a team keeps in registers, and where those exist. */
typedef struct fi__held_steps {
    int count;
    fi__coordinates *places; /* in the input of the reductions */
    fi__expr *is_inside;
} fi__held_steps;

/* Binds the group's reductions to their totals over a team. */
FI__LIB void fi__total_held_steps(fi__program *p, const fi__group *group,
                                  const fi__held_steps *held, bool by_lane);

/* A kernel in which each result of the anchor is a sum over steps. */
typedef struct fi__loop {
    fi__kernel_desc desc;
    fi__coordinates place; /* in the anchor */
    fi__index step;
} fi__loop;

/* With a thread's lanes along the anchor's axis `inner`. */
FI__LIB fi__loop fi__begin_loop(fi__lowering *l, const fi__group *group, int inner, int lanes,
                                const fi__shape *steps);
FI__LIB void fi__end_loop(fi__lowering *l, const fi__group *group, fi__loop *loop, fi__expr term,
                          const char *tactic);

/* ---- moments.c ---- */

/* The group's `moments`, after its own launch: from the `parts` that this has left, or else from
   its result. */
FI__LIB void fi__lower_moments(fi__lowering *l, const fi__group *group, const fi__memref *parts,
                               int part_pixels);

/* ---- prologue.c ---- */

/* Whether teams of this size can each compute a row of the group's left operand. */
FI__LIB bool fi__suits_prologue(const fi__group *group, int team, int lanes);
/* A guess at those that a member needs. */
FI__LIB int fi__prologue_registers(const fi__group *group, int team, int lanes);
/* Gives the descriptor its prologue, which leaves rows of `type` that are `stride` apart. */
FI__LIB void fi__add_prologue(fi__kernel_desc *desc, const fi__group *group, int team, fi_type type,
                              int64_t stride);

/* ---- The rows of table.h ---- */

#define FI__DECLARE_TACTIC(family, propose, ...)                                                   \
    FI__LIB void propose(fi__lowering *l, const fi__group *group, fi__choices *choices);
FI__TACTICS(FI__DECLARE_TACTIC)

/* ---- rules.c ---- */

/* Fails if one of the options' rules names no node or no tactic. */
FI__LIB void fi__check_tactic_rules(fi__job *job, const fi__script *script);
/* The numbers of those that apply, the last first. */
FI__LIB fi__ints fi__rules_for(fi__lowering *l, const fi__group *group);
/* Narrows the candidates, but never to none. */
FI__LIB void fi__apply_rule(fi__lowering *l, const fi_tactic_rule *rule, fi__choices *choices);

/* ---- choose.c ---- */

/* The launches that a candidate would add. */
FI__LIB fi__launches fi__try_candidate(fi__lowering *l, const fi__group *group,
                                       const fi__candidate *candidate);
/* Narrows the candidates to those that need the least that is not on the GPU already. Once a large
   model's files have changed, its weights cannot be laid out in any new way. */
FI__LIB void fi__keep_to_resident_weights(fi__lowering *l, const fi__group *group,
                                          fi__choices *choices);

/* ---- Each primitive's lowering. One that stands alone fills its destination, which is dense and
   row-major. ---- */

#define FI__DECLARE_LOWERING(name, rule, traits, operands, wide, reference, lowering, steps)       \
    FI__LIB void fi__lower_##lowering(fi__lowering *l, const fi__group *group);
FI__PRIMITIVES(FI__DECLARE_LOWERING)

#endif
