/* Operator fusion: divides the graph into groups. Going backwards, each node learns how its users
   read it. One that is read in one way only is computed where it is read. Any other is stored: by
   the first group that needs it, if that group reads it in step, and otherwise by a new group. */
#include "passes/quantization.h"

/* Bounds what each reader of a value computes again, in maps. A view's index arithmetic is more. */
enum { FI__MOST_RECOMPUTED = 256, FI__COST_OF_INDEXING = 16 };

/* One way of reading: an indexing map, from a group's coordinates to a value's. */
typedef struct fi__indexing {
    int group;  /* groups are numbered backwards, so the highest runs first */
    int number; /* 0 if in step with the group: element for element, or row for row */
} fi__indexing;

/* Anchors that can share a kernel: one matrix product, or all reductions of equal rows. */
typedef struct fi__peers {
    int first_group; /* the first group to run that holds some of their epilogue, or -1 */
} fi__peers;

typedef struct fi__fusion_facts {
    fi__value latest_anchor; /* the last one that it depends on */
    fi__peers *peers;        /* of that anchor */
    bool is_epilogue;        /* it can be computed in step with that anchor */
    const char *need;        /* why some user takes it from memory, whatever it is; or NULL */
    int recomputed;          /* the cost of computing it where it is read, if that is cheap; or 0 */
    int reductions;          /* how many of its uses are those */
    bool follows_range;      /* it is a tensor's range, or one number that is derived from that */
    bool is_read;
    bool is_read_many_ways;
    fi__indexing first; /* in the group that runs first; out of step if any there is */
} fi__fusion_facts;

typedef struct fi__fuser {
    fi__schedule *s;
    fi__fusion_facts *facts;
    fi__table peer_sets;
    fi__value *held_anchors; /* by group: an anchor whose epilogue it holds, or NULL */
    int indexings;           /* how many have been numbered */
} fi__fuser;

static fi__peers *fi__peers_of(fi__fuser *f, fi__value anchor) {
    fi__job *job = f->s->graph->job;
    const fi__shape *rows = &anchor->inputs[0]->shape;
    fi__key key = anchor->primitive != FI__REDUCE
                      ? anchor->key
                      : fi__mix_sizes(fi__mix(fi__mix(anchor->as.reduce.axes, anchor->is_weight),
                                              (uint64_t)anchor->partition),
                                      rows->dims, rows->rank);
    fi__peers *peers = FI__TOUCH(job, fi__peers, f->peer_sets, key);
    peers->first_group = -1; /* no group is formed until all facts are gathered */
    return peers;
}

static bool fi__is_broadcast(fi__value view) {
    fi__value x = view->inputs[0];
    for (int axis = 0; axis < fi__rank(view); axis++)
        if (!fi__is_unit(x, axis) &&
            (view->as.view.source[axis] != axis || view->as.view.step[axis] != 1))
            return false;
    return fi__rank(x) == fi__rank(view);
}

/* Whether `node` broadcasts a statistic of some rows back over those rows. */
static bool fi__broadcasts_back(const fi__fuser *f, fi__value node, fi__value input) {
    const fi__fusion_facts *facts = &f->facts[input->id];
    fi__value reduce = facts->latest_anchor;
    return reduce && facts->is_epilogue && reduce->primitive == FI__REDUCE &&
           node->is_weight == input->is_weight &&
           (node->primitive == FI__MAP ||
            (node->primitive == FI__VIEW && fi__is_broadcast(node))) &&
           fi__surely_same_shape(&input->shape, &reduce->shape) &&
           fi__surely_same_shape(&node->shape, &reduce->inputs[0]->shape);
}

static bool fi__widens(fi__value node) {
    return fi__is_map(node, FI__CAST) &&
           fi_type_size(node->type) > fi_type_size(node->inputs[0]->type);
}

/* Levels take less memory than what they stand for, so it is they that are stored. */
static bool fi__reads_levels(fi__value node) {
    return fi__decodes_levels(node) && !node->is_weight;
}

static bool fi__follows_range(const fi__fuser *f, fi__value node) {
    if (!fi__is_single(node)) return node->primitive == FI__EXTREMES;
    if (node->primitive == FI__REDUCE)
        return fi__describe_op(node->as.reduce.op)->traits & FI__CLAMPS;
    for (int i = 0; i < node->input_count; i++)
        if (f->facts[node->inputs[i]->id].follows_range) return true;
    return false;
}

/* Whether it is one number that an epilogue derives from a tensor's range, as its scale is. */
static bool fi__rescales_range(const fi__fuser *f, fi__value node) {
    return f->facts[node->id].follows_range &&
           (fi__is_map(node, FI__CAST) || fi__is_map(node, FI__MUL));
}

/* Views, and a few maps, are cheap enough to compute again wherever they are read. A long chain of
   them is not, since the reader of each link would repeat all the links before it. */
static int fi__recomputing_cost(const fi__fuser *f, fi__value node) {
    if (fi__is_view(node) && fi__is_splat(node)) return 1;
    if (node->primitive == FI__PACKED) return 1; /* its parts are stored */
    bool indexes = fi__has_trait(node, FI__INDEXES);
    bool follows_shapes = node->primitive == FI__MAP && node->is_constant && !node->is_weight;
    if (!indexes && !follows_shapes && !fi__widens(node) && !fi__reads_levels(node) &&
        !fi__rescales_range(f, node))
        return 0;
    int cost = indexes ? FI__COST_OF_INDEXING : 1;
    for (int i = 0; i < node->input_count; i++) cost += f->facts[node->inputs[i]->id].recomputed;
    return cost <= FI__MOST_RECOMPUTED ? cost : 0;
}

/* A view of what is stored anyway needs no memory of its own: tactics read through it. */
static fi__value fi__operand_to_store(const fi__fuser *f, fi__value work, fi__value operand) {
    const fi__placement *placements = f->s->placements;
    fi__value base = fi__view_base(operand);
    bool is_stored_anyway = !base->input_count || base->is_weight || f->s->uses[base->id] > 1 ||
                            f->facts[base->id].is_epilogue || fi__stands_alone(base) ||
                            placements[base->id].is_joined;
    /* Whoever computes it can store a narrower copy as well, unless `work` takes any type. */
    bool is_narrower = !fi__is_decoding(work) && !base->is_weight &&
                       placements[operand->id].type != placements[base->id].type;
    /* A tactic would have to copy it, which the kernel that computes the base may do on its way. */
    bool is_scrambled = operand == work->inputs[0] && fi__is_matrix_work(work) &&
                        f->facts[base->id].is_epilogue && fi__scrambles(f->s, operand);
    return is_stored_anyway && !is_narrower && !is_scrambled ? base : operand;
}

/* Whether it is only reduced, and follows from one value that others read too, as the squares in
   the norm of a residual do. Storing it would save its reader no load. */
static bool fi__is_term_of_shared(const fi__fuser *f, fi__value map, fi__value input) {
    const int *uses = f->s->uses;
    int own_uses = 0;
    for (int i = 0; i < map->input_count; i++) {
        if (map->inputs[i] == input) own_uses++;
        else if (!fi__is_splat(map->inputs[i])) return false;
    }
    return f->facts[map->id].reductions == uses[map->id] && uses[input->id] > own_uses;
}

/* Only cuBLASLt is fast at a batch of products. A widened result is more to store, which does not
   matter for a few rows that are stored in no other form. */
static bool fi__is_better_left(const fi__fuser *f, fi__value node, fi__value input) {
    fi__value anchor = f->facts[input->id].latest_anchor;
    bool is_batched = anchor->primitive == FI__MATMUL && !fi__is_unit(anchor, 0);
    if (node->primitive != FI__MAP || !fi__is_matrix_work(anchor)) return false;
    bool may_widen =
        fi__runs_in_steps(f->s) && fi__has_few_rows(anchor) && f->s->uses[input->id] == 1;
    return is_batched || (fi__widens(node) && !may_widen) || fi__is_term_of_shared(f, node, input);
}

static void fi__find_epilogue(fi__fuser *f, fi__value node) {
    fi__fusion_facts *own = &f->facts[node->id];
    if (fi__is_anchor(node)) {
        own->latest_anchor = node;
        own->peers = fi__peers_of(f, node);
        own->is_epilogue = true;
        return;
    }
    for (int i = 0; i < node->input_count; i++) {
        const fi__fusion_facts *input = &f->facts[node->inputs[i]->id];
        if (node->inputs[i]->is_weight != node->is_weight || !input->latest_anchor) continue;
        if (!own->latest_anchor || input->latest_anchor->id > own->latest_anchor->id)
            own->latest_anchor = input->latest_anchor, own->peers = input->peers;
    }
    bool must_wait = false;
    for (int i = 0; own->peers && i < node->input_count; i++) {
        const fi__fusion_facts *input = &f->facts[node->inputs[i]->id];
        if (input->peers != own->peers) continue;
        bool broadcasts = fi__broadcasts_back(f, node, node->inputs[i]);
        bool follows = input->is_epilogue && fi__reads_in_step(node, node->inputs[i]) &&
                       !fi__is_better_left(f, node, node->inputs[i]);
        own->is_epilogue |= broadcasts || (follows && !input->need);
        /* Other elements of the anchor's result exist only once its kernel has ended. */
        must_wait |= !broadcasts && !follows && input->latest_anchor == own->latest_anchor;
    }
    own->is_epilogue &= !must_wait;
}

/* The first reason is the one that is reported. */
static void fi__need_memory(fi__fuser *f, fi__value node, const char *reason) {
    bool stays_packed = node->primitive == FI__PACKED && !f->s->placements[node->id].parent;
    if (!f->facts[node->id].need && !stays_packed) f->facts[node->id].need = reason;
}

/* Returns the input that it computes, or -1. */
static int fi__take_in_bias(fi__fuser *f, fi__value node) {
    if (node->primitive != FI__ATTENTION) return -1;
    fi__bias_parts parts = fi__parts_of_bias(f->s, node);
    FI__EACH (fi__value, map, parts.maps) f->facts[(*map)->id].recomputed = 1;
    FI__EACH (fi__value, operand, parts.operands)
        fi__need_memory(f, *operand, "attention computes its bias from it");
    return parts.maps.count ? node->as.attention.bias : -1;
}

static void fi__gather_facts(fi__fuser *f) {
    const fi__schedule *s = f->s;
    FI__EACH (fi__output, output, s->graph->outputs)
        f->facts[output->value->id].need = FI__RESULT_BOUNDARY;
    FI__EACH (fi__value, node, s->graph->nodes)
        if (s->uses[(*node)->id] && (*node)->primitive == FI__REDUCE)
            f->facts[(*node)->inputs[0]->id].reductions++;
    for (int id = 0; id < s->graph->nodes.count; id++) {
        fi__value node = s->graph->nodes.items[id];
        const fi__placement *placement = &s->placements[id];
        if (!s->uses[id]) continue;
        if (placement->parent || (placement->is_joined && node->primitive == FI__CONCAT))
            fi__need_memory(f, node, "it is written to its place in a concatenation");
        if (fi__stands_alone(node))
            fi__need_memory(f, node, "it has a kernel of its own, which takes no epilogue");

        fi__find_epilogue(f, node);
        f->facts[id].follows_range = fi__follows_range(f, node);
        f->facts[id].recomputed = fi__recomputing_cost(f, node);
        for (int i = 0, computed = fi__take_in_bias(f, node); i < node->input_count; i++) {
            fi__value input = node->inputs[i];
            if (fi__matrix_operands(node) && i != computed)
                fi__need_memory(f, fi__operand_to_store(f, node, input),
                                "matrix work reads it, and takes its operands from memory");
            if (node->primitive == FI__FENCE)
                fi__need_memory(f, input, "the options keep it apart from what reads it");
            if (input->is_weight && (!node->is_weight || node->primitive == FI__PACKED))
                fi__need_memory(f, fi__view_base(input), "it is a weight, computed only once");
        }
    }
}

static void fi__note_read(fi__fusion_facts *facts, fi__indexing read) {
    if (facts->is_read && (read.group != facts->first.group || read.number != facts->first.number))
        facts->is_read_many_ways = true;
    if (!facts->is_read || read.group > facts->first.group ||
        (read.group == facts->first.group && read.number))
        facts->first = read;
    facts->is_read = true;
}

/* A group can hold the epilogues of only one set of peers. */
static bool fi__may_hold(const fi__fuser *f, int group, fi__value anchor) {
    fi__value held = f->held_anchors[group];
    return !held || f->facts[held->id].peers == f->facts[anchor->id].peers;
}

static void fi__hold(fi__fuser *f, int group, fi__value anchor) {
    int *first_group = &f->facts[anchor->id].peers->first_group;
    *first_group = FI__MAX(*first_group, group);
    f->held_anchors[group] = anchor;
}

static bool fi__stays_in_step(fi__fuser *f, fi__value node, fi__value input, fi__indexing read) {
    if (input->is_weight != node->is_weight) return false;
    if (node->primitive == FI__REDUCE || fi__reads_in_step(node, input)) return true;
    fi__value reduce = f->facts[input->id].latest_anchor;
    if (read.number || !fi__broadcasts_back(f, node, input) || !fi__may_hold(f, read.group, reduce))
        return false;
    fi__hold(f, read.group, reduce);
    return true;
}

static void fi__read_inputs(fi__fuser *f, fi__value node, fi__indexing read, bool many_ways) {
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        fi__indexing through = read;
        if (!fi__stays_in_step(f, node, input, read)) through.number = ++f->indexings;
        fi__note_read(&f->facts[input->id], through);
        f->facts[input->id].is_read_many_ways |= many_ways;
    }
}

/* Why the first group that reads `node` may not also compute it, or NULL if it may. `need` is why
   it has to be stored, if it has. */
static const char *fi__obstacle_to_joining(const fi__fuser *f, fi__value node, const char *need) {
    const fi__fusion_facts *own = &f->facts[node->id];
    if (!own->is_read || fi__stands_alone(node) || f->s->placements[node->id].is_joined)
        return need;
    fi__value base = fi__view_base(node);
    bool is_free = (base->primitive == FI__PACKED || (base != node && !base->input_count)) && !need;
    if (f->s->groups.items[own->first.group].size >= (is_free ? 4 : 1) * FI__LARGEST_GROUP)
        return need ? need : "the kernel that reads it has reached the largest size";
    if (own->first.number) {
        if (need || !own->is_epilogue || own->recomputed) return need;
        return "it is read in another order than that in which it is computed";
    }
    if (!own->is_epilogue || fi__may_hold(f, own->first.group, own->latest_anchor)) return NULL;
    if (fi__reads_levels(node)) return need;
    return need ? need : "what reads it belongs to another convolution, matmul or reduction";
}

static bool fi__is_short_map(const fi__fuser *f, fi__value node) {
    return !f->facts[node->id].is_epilogue && !node->is_weight && !fi__stands_alone(node) &&
           !f->s->placements[node->id].is_joined &&
           fi__guess(fi__count(node)) <= FI__MOST_IN_SHORT_MAP;
}

/* Horizontal fusion: the group that would run next, if both are short maps of one form; or -1. */
static int fi__group_alongside(const fi__fuser *f, fi__value node) {
    int next = f->s->groups.count - 1;
    if (next < 0 || f->held_anchors[next] || f->s->groups.items[next].size >= FI__LARGEST_GROUP / 2)
        return -1;
    fi__value other = f->s->groups.items[next].stores.items[0];
    bool are_alike = fi__is_short_map(f, node) && fi__is_short_map(f, other) &&
                     node->partition == other->partition &&
                     f->s->placements[node->id].inner == f->s->placements[other->id].inner &&
                     fi__surely_same_shape(&node->shape, &other->shape);
    return are_alike ? next : -1;
}

/* One that runs before all that read `node`: with other results of its anchor, beside another
   short map, or a new one. */
static int fi__group_to_store(fi__fuser *f, fi__value node, const char *boundary) {
    const fi__fusion_facts *own = &f->facts[node->id];
    int sibling = own->is_epilogue ? own->peers->first_group : fi__group_alongside(f, node);
    if (sibling > (own->is_read ? own->first.group : -1) &&
        f->s->groups.items[sibling].size < FI__LARGEST_GROUP)
        return sibling;
    fi__group empty = FI__ZERO;
    empty.boundary = boundary;
    FI__PUSH(f->s->graph->job, f->s->groups, empty);
    return f->s->groups.count - 1;
}

/* A statistic stored beside its rows takes a row kernel, even with no reduction left. */
static bool fi__mixes_sizes(const fi__group *group, fi__value held_anchor) {
    fi__value first = group->stores.items[0], latest = group->stores.items[group->stores.count - 1];
    return held_anchor && held_anchor->primitive == FI__REDUCE &&
           !fi__surely_equal(fi__count(first), fi__count(latest));
}

static void fi__place_node(fi__fuser *f, fi__value node) {
    fi__job *job = f->s->graph->job;
    const fi__fusion_facts *own = &f->facts[node->id];
    const char *need = own->need;
    if (!need && own->is_read_many_ways && !own->recomputed)
        need = "it is read in several ways, and would be computed again for each";
    const char *obstacle = fi__obstacle_to_joining(f, node, need);
    bool is_stored = need || obstacle;
    fi__indexing read = own->first;
    if (obstacle) {
        read.group = fi__group_to_store(f, node, obstacle);
        read.number = 0;
    }
    fi__group *group = &f->s->groups.items[read.group];
    group->size++;
    group->origin = fi__join_origins(job, group->origin, node->origin);
    node->is_stored = is_stored;
    if (is_stored) FI__PUSH(job, group->stores, node);
    if (node->primitive == FI__REDUCE) FI__PUSH(job, group->reductions, node);
    fi__value held = f->held_anchors[read.group];
    if (fi__is_anchor(node) || fi__stands_alone(node)) group->anchor = node;
    else if (is_stored && !group->anchor && fi__mixes_sizes(group, held)) group->anchor = held;
    if (own->is_epilogue && !read.number && fi__may_hold(f, read.group, own->latest_anchor))
        fi__hold(f, read.group, own->latest_anchor);
    fi__read_inputs(f, node, read, !is_stored && own->is_read_many_ways);
}

void fi__fuse(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    fi__fuser f = FI__ZERO;
    f.s = s;
    f.facts = FI__NEW(s->graph->job, fi__fusion_facts, nodes->count);
    f.held_anchors = FI__NEW(s->graph->job, fi__value, nodes->count);
    fi__gather_facts(&f);
    for (int id = nodes->count - 1; id >= 0; id--)
        if (s->uses[id] && nodes->items[id]->input_count) fi__place_node(&f, nodes->items[id]);
    for (int front = 0, back = s->groups.count - 1; front < back; front++, back--) {
        fi__group swapped = s->groups.items[front];
        s->groups.items[front] = s->groups.items[back];
        s->groups.items[back] = swapped;
    }
    if (s->graph->primitives >> FI__ATTENTION & 1) fi__quantize_attention_results(s);
}
