/* Concat elimination: the pieces are written straight into slices of the result. One whose pieces
   already lie side by side in another is just a name for that stretch. */
#include "passes/passes.h"

enum { FI__MOST_SELECTED_PIECES = 4 };

static bool fi__can_share(const fi__schedule *s, fi__value piece, fi__value parent,
                          fi__size offset) {
    const fi__placement *own = &s->placements[piece->id], *parents = &s->placements[parent->id];
    return own->type == parents->type && own->inner == parents->inner &&
           (parents->inner != parent->as.axis ||
            fi__surely_multiple(offset, fi__fixed(fi__channel_alignment(own->type))));
}

static bool fi__alias_stretch(fi__schedule *s, fi__value concat) {
    fi__placement *own = &s->placements[concat->id];
    const fi__placement *first = &s->placements[concat->inputs[0]->id];
    if (!first->parent || first->parent->as.axis != concat->as.axis || own->parent ||
        own->slot >= 0 || !fi__can_share(s, concat, first->parent, first->offset))
        return false;
    fi__size offset = first->offset;
    for (int i = 0; i < concat->input_count; i++) {
        const fi__placement *piece = &s->placements[concat->inputs[i]->id];
        if (piece->parent != first->parent || !fi__surely_equal(piece->offset, offset))
            return false;
        offset = fi__size_add(offset, fi__dim(concat->inputs[i], concat->as.axis));
    }
    own->parent = first->parent;
    own->offset = first->offset;
    return true;
}

static void fi__adopt_pieces(fi__schedule *s, fi__value concat) {
    const fi__placement *own = &s->placements[concat->id];
    fi__size offset = FI__ZERO;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        fi__placement *placement = &s->placements[piece->id];
        bool is_movable = piece->input_count && !fi__stands_alone(piece) &&
                          piece->is_weight == concat->is_weight && !placement->parent &&
                          placement->slot < 0;
        if (is_movable && (s->uses[piece->id] == 1 || fi__can_share(s, piece, concat, offset))) {
            *placement = *own;
            placement->slot = -1;
            placement->parent = concat;
            placement->offset = offset;
            placement->is_joined = false;
        }
        offset = fi__size_add(offset, fi__dim(piece, concat->as.axis));
    }
}

/* By node id: whether a kernel that runs anyway can store it at no cost. */
static const bool *fi__find_free_stores(const fi__schedule *s) {
    bool *is_free = FI__NEW(s->graph->job, bool, s->graph->nodes.count);
    FI__EACH (fi__value, each, s->graph->nodes) {
        fi__value node = *each;
        bool is_shared = s->uses[node->id] > 1 && node->input_count && !fi__is_view(node);
        is_free[node->id] = !node->is_constant &&
                            (fi__is_anchor(node) || is_shared || node->primitive == FI__CONCAT);
        for (int i = 0; i < node->input_count; i++)
            is_free[node->id] |= is_free[node->inputs[i]->id] &&
                                 fi__reads_in_step(node, node->inputs[i]) &&
                                 node->inputs[i]->primitive != FI__CONCAT;
    }
    return is_free;
}

/* A few pieces that would each take a launch are better picked inside whatever reads them. */
static bool fi__is_better_selected(fi__value concat, const bool *is_free) {
    for (int i = 0; i < concat->input_count; i++)
        if (is_free[concat->inputs[i]->id]) return false;
    return concat->input_count <= FI__MOST_SELECTED_PIECES;
}

void fi__join_in_place(fi__schedule *s) {
    const bool *is_free = fi__find_free_stores(s);
    /* Backwards, as a concatenation that extends another comes after it. */
    for (int id = s->graph->nodes.count - 1; id >= 0; id--) {
        fi__value node = s->graph->nodes.items[id];
        if (!s->uses[id] || node->primitive != FI__CONCAT) continue;
        if (!fi__alias_stretch(s, node)) {
            if (!s->placements[id].is_joined && fi__is_better_selected(node, is_free)) continue;
            fi__adopt_pieces(s, node);
        }
        s->placements[id].is_joined = true;
    }
}
