/* A plan is the flat list of launches that runs one segment, at all the sizes in its domain. It is
   a template, which no run changes, and so all contexts share it. */
#ifndef FI__PLAN_H
#define FI__PLAN_H

#include "cuda/memory.h"
#include "import/import.h"
#include "plan/domain.h"
#include "tactics/tactics.h"

/* What all plans of a model share. The model's lock guards it. */
typedef struct fi__planner {
    fi__arena *arena;
    const fi__script *script;
    fi__device device;
    fi__memory_pool pool; /* it has a lock of its own */
    fi__jit jit;
    fi__blas blas;
    fi__table weights;       /* a buffer's key, to its fi__weight */
    fi__table results;       /* a bucket, to its fi__tuning_result */
    fi__table known_tactics; /* a layer, to its list; see known.h */
    bool is_prepared;        /* and so tunes only in further preparations */
} fi__planner;

/* The table of addresses that a run supplies. Slot `s` is entry FI__FIRST_SLOT + s. */
enum { FI__ABSOLUTE, FI__ARENA_BASE, FI__WORKSPACE_BASE, FI__FIRST_SLOT };

typedef struct fi__result {
    int slot;
    fi_type type;
    fi__shape shape;
    int64_t most_bytes;
} fi__result;

/* Launches in a row that are replayed as one graph. */
typedef struct fi__launch_range {
    int first, end;
    fi__ints bases; /* those that they use */
} fi__launch_range;

/* All of a plan, and the longest range that touches no input or output of the model. */
enum { FI__WHOLE_RANGE, FI__INTERIOR_RANGE, FI__RANGE_COUNT };

typedef struct fi__node_fate {
    int node;
    fi_fate fate;
} fi__node_fate;

/* A node may be listed often, and the most telling fate counts. Launches list their own. */
typedef FI__ARRAY(fi__node_fate) fi__fates;

typedef struct fi__plan {
    fi__arena memory; /* holds the plan itself */
    const fi_options *options;
    fi__planner *planner;
    fi__domain domain; /* all sizes below are kept in its recording */
    fi__launches launches;
    fi__launch_range ranges[FI__RANGE_COUNT];
    fi__sizes frozen_sizes; /* with an argument table, those that a graph of the interior holds */
    FI__ARRAY(struct fi__slab *) slabs; /* those that hold its weights */
    fi__size arena_bytes;
    int64_t most_arena_bytes;
    size_t workspace_bytes;
    FI__ARRAY(fi__result) results;
    const fi__state_use *states;
    const fi__continuation *continuation; /* NULL if the run ends here */

    /* Metadata. Its figures are those of the sizes that it was planned with. */
    fi__ints *nodes; /* by launch: the ONNX nodes that it covers */
    fi__fates fates;
    FI__ARRAY(fi_stage_info) stages; /* only after a dry run */
} fi__plan;

static inline bool fi__has_argument_table(const fi__plan *plan) {
    return plan->launches.count && plan->launches.items->writes_table;
}

/* A preparation plans for its own sizes alone, and then covers the range between those of all. */
typedef enum fi__purpose {
    FI__FOR_A_RUN,
    FI__FOR_A_REPORT,
    FI__FOR_PINS, /* see runtime/pins.c */
    FI__FOR_COVERAGE,
    FI__FOR_RANGE, /* the one cell of a range that is tuned */
    FI__FOR_PREPARATION
} fi__purpose;

/* A segment, and what its sizes follow from. With no tape, they are plain numbers. */
typedef struct fi__lowered_segment {
    fi__segment segment;
    fi__unknowns unknowns;
    fi__tape *tape;
} fi__lowered_segment;

/* ---- plan.c. The caller holds the model's lock. ---- */

/* Compiles, tunes and computes weights as needed, on `stream`, and waits for it. With
   `defers_kernels`, the caller loads those of the plan's launches before anything runs it. */
FI__LIB fi__plan *fi__make_plan(fi__job *job, fi__planner *planner, const fi__stream *stream,
                                const fi__lowered_segment *source, fi__purpose purpose,
                                bool defers_kernels);
/* The untuned plan for any GPU. It can be read, but not run. */
FI__LIB fi__plan *fi__dry_run_plan(fi__job *job, fi__planner *planner, const fi__card *card,
                                   const fi__lowered_segment *source);
/* Takes a fi__plan, of which no run is in flight. */
FI__LIB void fi__free_plan(void *plan);

/* ---- check.c ---- */

/* Fails unless `old`, with these values, does just what `fresh` does as it was planned. */
FI__LIB void fi__compare_plans(fi__job *job, const fi__plan *old, const int64_t *values,
                               const fi__plan *fresh);

/* ---- replay.c ---- */

/* A set of addresses that a range has run with. */
typedef struct fi__replay {
    fi__key addresses;
    void *graph; /* NULL until it recurs */
} fi__replay;

typedef struct fi__replays {
    fi__replay items[4];
    int oldest;
} fi__replays;

/* A plan at one set of sizes. */
typedef struct fi__instance {
    const fi__plan *plan;
    int64_t *values; /* of its recording */
    fi__replays replays[FI__RANGE_COUNT];
} fi__instance;

FI__LIB void fi__find_launch_ranges(fi__job *job, const fi__script *script, fi__plan *plan);
/* Whether they differ only in what goes through an argument table. */
FI__LIB bool fi__share_graphs(const fi__instance *a, const fi__instance *b);
FI__LIB void fi__forget_graphs(const fi__device *device, fi__instance *instance);
/* Puts it on `stream`: launch by launch the first time that it meets these addresses, and
   afterwards as a graph, which it captures on `spare`. While the caller's addresses keep changing,
   the interior is still a graph. With no `spare`, nothing is. False if cuBLASLt refuses a product:
   the plan is then of no use, and the next that is made takes another tactic. */
FI__LIB bool fi__run_instance(fi__job *job, fi__instance *instance, const fi__stream *stream,
                              const fi__stream *spare, const fi__address *bases);

/* Waits, and fails if a kernel has met an index out of range since the last wait. */
FI__LIB void fi__await_stream(fi__job *job, const fi__planner *planner, const fi__stream *stream);

/* ---- metadata.c ---- */

/* Makes `fate` the more telling of the two, for a node that is met more than once. */
FI__LIB void fi__raise_fate(fi_fate *fate, fi_fate evidence);
/* Whatever the segment needs is a view, until a launch is found to cover it. */
FI__LIB fi__fates fi__fates_at_import(fi__job *job, fi__arena *arena, const fi__script *script,
                                      const fi__segment *segment);
/* Such as "Conv+Add+Relu", in scratch memory. */
FI__LIB const char *fi__launch_name(fi__job *job, const fi__script *script, const fi__ints *nodes);
/* A copy in `arena`. Launches of one problem share their list, and through `kept` so do copies. */
FI__LIB const fi_candidate_info *fi__keep_candidates(fi__job *job, fi__arena *arena,
                                                     fi__table *kept, const fi__launch *launch);
/* Gives the plan, and its copies of `launches`, all that reports and Nsight are told of them. */
FI__LIB void fi__keep_metadata(fi__job *job, const fi__script *script, const fi__segment *segment,
                               const fi__launches *launches, fi__plan *plan);
FI__LIB void fi__keep_stages(fi__job *job, const fi__script *script, const fi__schedule *schedule,
                             fi__plan *plan);

/* ---- memory.c ---- */

/* Where a buffer ends up, and from which launch to which it is needed. */
typedef struct fi__assignment {
    int base;
    fi__size offset, bytes;
    int64_t most_offset, most_bytes; /* where it is packed, with every buffer at its largest */
    FI__ARRAY(struct fi__assignment *) below; /* those under it that are alive at some same time */
    int first, last;
    bool is_kept, is_needed, is_filled; /* buffers that are filled once */
} fi__assignment;

typedef FI__ARRAY(fi__assignment *) fi__assignments;

typedef struct fi__packing {
    fi__size bytes;
    int64_t most_bytes;
} fi__packing;

FI__LIB fi__assignment *fi__new_assignment(fi__job *job, const fi__buffer *buffer, int base);
/* Gives each an offset, overlapping only those with disjoint lifetimes. */
FI__LIB fi__packing fi__pack_assignments(fi__job *job, const fi__assignments *assignments,
                                         int launch_count);
/* Places every buffer that has no place yet, and returns the size of the arena. With no
   `workspace_bytes` to set, cuBLASLt's workspace lies in the arena too. */
FI__LIB fi__packing fi__place_buffers(fi__job *job, const fi__launches *launches,
                                      size_t *workspace_bytes);
/* A copy in `arena` whose references go by base, no longer by buffer. */
FI__LIB fi__launch fi__bind_launch(fi__job *job, fi__arena *arena, const fi__launch *launch);

/* ---- weights.c ---- */

/* Moves the launches that fill weights out of `launches`. */
FI__LIB fi__launches fi__split_off_setup(fi__job *job, fi__launches *launches);
/* Finds or fills every weight that `launches` read, and has the plan hold it. Their kernels
   compile with those of `setup`, unless they are deferred. False if cuBLASLt refuses a product. */
FI__LIB bool fi__provide_weights(fi__job *job, fi__plan *plan, const fi__stream *stream,
                                 const fi__launches *setup, const fi__launches *launches,
                                 bool defers_kernels);
/* Those that no other plan holds: their size, and freeing them. */
FI__LIB size_t fi__unshared_weight_bytes(const fi__plan *plan);
FI__LIB void fi__release_weights(fi__plan *plan);

/* ---- tuner.c ---- */

/* Lowers the schedule with the fastest tactics. A preparation times those that it does not know
   yet, and so does a run that has no known tactic to take, unless the sizes vary. */
FI__LIB fi__launches fi__lower_tuned(fi__job *job, fi__planner *planner, const fi__stream *stream,
                                     const fi__schedule *schedule, fi__purpose purpose);
/* One that takes the cost model's choices, and so needs no GPU. */
FI__LIB fi__lowering fi__untuned_lowering(fi__job *job, fi__planner *planner, const fi__card *card,
                                          const fi__schedule *schedule);

#endif
