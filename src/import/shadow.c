/* Which values the host can follow, and how it does. */
#include "import/importer.h"

#include "base/snapshot.h"
#include "reference/node.h"
#include "reference/reference.h"

/* What is computed in each iteration must be tiny. What is only looked up is fetched once. */
enum { FI__MOST_COMPUTED_ON_HOST = 64, FI__MOST_LOOKED_UP_ON_HOST = 1 << 16 };

static bool fi__is_alias(fi__value x) {
    return x->primitive == FI__RESHAPE || x->primitive == FI__FENCE;
}

/* ---- Evaluating ---- */

static const void *fi__shadow_elements(fi__job *job, const fi__shadow *shadow, int id,
                                       const fi__slot_reader *reader) {
    const fi__shadow_node *node = &shadow->nodes.items[id];
    fi__value x = node->value;
    if (x->primitive == FI__CONSTANT) return x->data;
    if (x->primitive == FI__INPUT)
        return reader->read(job, reader->data, x->as.slot, fi__bytes(x), id < shadow->needed_count);
    const void *in[FI__MOST_COMPUTED_ON_HOST] = {NULL}; /* no piece of a concat is empty */
    for (int i = 0; i < x->input_count; i++) {
        in[i] = shadow->nodes.items[x->inputs[i]->id].elements;
        if (!in[i]) return NULL;
    }
    if (fi__is_alias(x)) return in[0];
    fi__reference_into(job, x, in, node->room);
    return node->room;
}

static void fi__evaluate_shadow_nodes(fi__job *job, const fi__shadow *shadow, int first, int end,
                                      const fi__slot_reader *reader) {
    for (int id = first; id < end; id++)
        shadow->nodes.items[id].elements = fi__shadow_elements(job, shadow, id, reader);
}

static bool fi__is_true_on_host(const fi__shadow *shadow, int id) {
    return *(const char *)shadow->nodes.items[id].elements != 0;
}

/* It goes no further than the run would, since a later iteration may index out of range. */
bool fi__passes_guards(fi__job *job, const fi__shadow *shadow, const fi__slot_reader *reader) {
    int done = 0;
    FI__EACH (fi__guard, guard, shadow->guards) {
        fi__evaluate_shadow_nodes(job, shadow, done, guard->end, reader);
        if (fi__is_true_on_host(shadow, guard->node) != guard->holds) return false;
        done = guard->end;
    }
    return true;
}

void fi__evaluate_shadow(fi__job *job, const fi__shadow *shadow, const fi__slot_reader *reader) {
    fi__evaluate_shadow_nodes(job, shadow, 0, shadow->nodes.count, reader);
}

/* ---- Choosing ---- */

/* Floats count only as scalars, or the host would repeat a small model's real work. */
static bool fi__suits_the_host(const fi__script *script, fi__value x) {
    if (fi__is_alias(x)) return true;
    if (fi__has_trait(x, FI__IS_PRODUCT | FI__STANDS_ALONE) || x->custom) return false;
    int64_t size = fi__count(x->primitive == FI__REDUCE ? x->inputs[0] : x);
    if (x->is_constant) return size <= FI__MOST_LOOKED_UP_ON_HOST;
    if ((fi__is_float(x->type) || fi__is_code(x->type)) && fi__count(x) > 1) return false;
    if (x->primitive != FI__INPUT) return size <= FI__MOST_COMPUTED_ON_HOST;
    return size <= FI__MOST_LOOKED_UP_ON_HOST && x->as.slot != fi__random_slot(script);
}

bool fi__can_follow(fi__importer *im, fi__value x) {
    fi__follower *f = &im->follower;
    while (f->can_follow.count <= x->id) {
        fi__value node = im->g->nodes.items[f->can_follow.count];
        bool can = fi__suits_the_host(im->script, node);
        for (int i = 0; i < node->input_count; i++) can &= f->can_follow.items[node->inputs[i]->id];
        FI__PUSH(im->job, f->can_follow, can);
    }
    return f->can_follow.items[x->id];
}

/* ---- Building ---- */

fi__shadow_node fi__shadow_node_for(fi__job *job, fi__arena *arena, fi__value x) {
    fi__shadow_node node = {x, NULL, NULL};
    if (x->input_count && !fi__is_alias(x)) node.room = FI__KEEP(job, arena, char, fi__bytes(x));
    return node;
}

static bool fi__needs_no_copying(fi__value x, const void *follower) {
    return x->is_constant || fi__table_get(&((const fi__follower *)follower)->copies, x->key);
}

/* Of a constant, which is folded, or of a node whose inputs need no copying. */
static fi__value fi__copy_to_shadow(fi__job *job, fi__follower *f, fi__value x) {
    fi__value copy = (fi__value)fi__table_get(&f->copies, x->key);
    if (copy) return copy;
    if (x->primitive == FI__CONSTANT) fi__page_in(job, x->data, fi__bytes(x));
    if (x->is_constant && x->primitive != FI__CONSTANT) {
        copy = fi__literal(f->g, x->type, &x->shape, fi__evaluate_constant(job, x));
    } else {
        fi__value *inputs = FI__NEW(job, fi__value, x->input_count);
        for (int i = 0; i < x->input_count; i++)
            inputs[i] = fi__copy_to_shadow(job, f, x->inputs[i]);
        f->g->origin = fi__first_origin(x->origin);
        copy = fi__clone(f->g, x, inputs);
    }
    fi__table_put(job, &job->scratch, &f->copies, x->key, copy);
    if (copy->id == f->shadow.nodes.count)
        FI__PUSH(job, f->shadow.nodes, fi__shadow_node_for(job, &job->scratch, copy));
    return copy;
}

/* Returns its id in the shadow. */
static int fi__follow(fi__importer *im, fi__value x) {
    fi__follower *f = &im->follower;
    if (!f->g) f->g = fi__graph_create(im->job, 0);
    fi__values nodes = fi__dependencies(im->job, x, fi__needs_no_copying, f);
    FI__EACH (fi__value, node, nodes) fi__copy_to_shadow(im->job, f, *node);
    return fi__copy_to_shadow(im->job, f, x)->id;
}

bool fi__guard_condition(fi__importer *im, fi__value condition) {
    fi__shadow *shadow = &im->follower.shadow;
    int done = shadow->nodes.count;
    fi__guard guard = {fi__follow(im, condition), 0, false};
    guard.end = shadow->needed_count = shadow->nodes.count;
    fi__evaluate_shadow_nodes(im->job, shadow, done, guard.end, im->reader);
    guard.holds = fi__is_true_on_host(shadow, guard.node);
    FI__PUSH(im->job, shadow->guards, guard);
    return guard.holds;
}

fi__shadow fi__finish_shadow(fi__importer *im, const fi__table *asked) {
    fi__shadow *shadow = &im->follower.shadow;
    fi__graph *g = im->g;
    bool is_in_loop = im->position < im->script->step_count && im->script->steps[im->position].loop;
    int kept = 0;
    /* An answer is a constant from then on, so the device has no use for it. */
    FI__EACH (fi__output, output, g->outputs) {
        if (is_in_loop && fi__item_at(asked, output->slot) && fi__can_follow(im, output->value)) {
            fi__shadow_output answer = {output->slot, fi__follow(im, output->value)};
            FI__PUSH(im->job, shadow->outputs, answer);
        } else {
            g->outputs.items[kept++] = *output;
        }
    }
    g->outputs.count = kept;
    shadow->needed_count = shadow->nodes.count;
    FI__EACH (fi__output, output, g->outputs) {
        bool is_followed = is_in_loop && fi__count(output->value) <= FI__MOST_COMPUTED_ON_HOST &&
                           fi__can_follow(im, output->value);
        fi__shadow_output both = {output->slot, is_followed ? fi__follow(im, output->value) : -1};
        FI__PUSH(im->job, shadow->outputs, both);
    }
    return *shadow;
}
