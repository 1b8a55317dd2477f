/* Layers that share a node are joined. Some nodes, such as a Concat that is written in place or a
   scale that is folded into many weights, are in several layers of one profile. Joining through
   those would make one group of the whole model, so such a node counts only where it is the main
   one. */
#include "layers.h"

#include <stdlib.h>
#include <string.h>

enum { NO_LAYER = -1 };

typedef struct mention {
    const char *node;
    int side, layer;
    bool is_main;
} mention;

typedef struct matcher {
    const layer_list *sides;
    int *groups; /* each layer's points to a lower one of its group, or to itself */
    mention *mentions;
    int mention_count;
} matcher;

static int first_number(const matcher *m, int side) { return side ? m->sides[0].count : 0; }

static int group_of(const matcher *m, int number) {
    while (m->groups[number] != number) number = m->groups[number] = m->groups[m->groups[number]];
    return number;
}

static void join(const matcher *m, int a, int b) {
    a = group_of(m, a);
    b = group_of(m, b);
    m->groups[a > b ? a : b] = a > b ? b : a;
}

/* ---- By name ---- */

static void add_mention(matcher *m, const char *node, int side, int index, bool is_main) {
    mention item = {node, side, first_number(m, side) + index, is_main};
    m->mentions = (mention *)with_room_for_one_more(m->mentions, m->mention_count, sizeof item);
    m->mentions[m->mention_count++] = item;
}

static int compare_mentions(const void *a, const void *b) {
    return strcmp(((const mention *)a)->node, ((const mention *)b)->node);
}

static void list_mentions(matcher *m) {
    for (int side = 0; side < 2; side++) {
        for (int i = 0; i < m->sides[side].count; i++) {
            const layer *l = &m->sides[side].items[i];
            add_mention(m, l->label, side, i, true);
            for (int n = 0; n < l->node_count; n++) add_mention(m, l->nodes[n], side, i, false);
        }
    }
    if (m->mentions)
        qsort(m->mentions, (size_t)m->mention_count, sizeof(mention), compare_mentions);
}

/* The layer on one side that a node's mentions stand for. */
static int owner(const matcher *m, const mention *first, const mention *end, int side) {
    int only = NO_LAYER;
    bool is_shared = false;
    for (const mention *at = first; at < end; at++) {
        if (at->side != side) continue;
        if (at->is_main) return at->layer;
        is_shared |= only != NO_LAYER && group_of(m, only) != group_of(m, at->layer);
        only = at->layer;
    }
    return is_shared ? NO_LAYER : only;
}

static void join_main_layers(const matcher *m, const mention *first, const mention *end) {
    const mention *earlier = NULL;
    for (const mention *at = first; at < end; at++) {
        if (!at->is_main) continue;
        if (earlier) join(m, earlier->layer, at->layer);
        earlier = at;
    }
}

static void join_owners(const matcher *m, const mention *first, const mention *end) {
    int a = owner(m, first, end, 0), b = owner(m, first, end, 1);
    if (a != NO_LAYER && b != NO_LAYER) join(m, a, b);
}

static void for_each_node(const matcher *m,
                          void (*visit)(const matcher *, const mention *, const mention *)) {
    const mention *last = m->mentions + m->mention_count;
    for (const mention *first = m->mentions, *end = first; first < last; first = end) {
        while (end < last && compare_mentions(first, end) == 0) end++;
        visit(m, first, end);
    }
}

/* ---- By position ---- */

static int index_with_node(const layer_list *layers, const char *node) {
    for (int i = 0; i < layers->count; i++)
        for (int n = 0; n < layers->items[i].node_count; n++)
            if (strcmp(layers->items[i].nodes[n], node) == 0) return i;
    return NO_LAYER;
}

static bool has_partner(const matcher *m, int side, int index) {
    int group = group_of(m, first_number(m, side) + index);
    for (int i = 0; i < m->sides[!side].count; i++)
        if (group_of(m, first_number(m, !side) + i) == group) return true;
    return false;
}

/* A range names only its two ends. It takes the other profile's layers between them that have no
   partner. An end is often a constant, which is in no layer: it then goes on as far as it can. */
static void join_range(const matcher *m, int side, int index) {
    const layer *range = &m->sides[side].items[index];
    const layer_list *others = &m->sides[!side];
    int first = index_with_node(others, range->nodes[0]);
    int last = index_with_node(others, range->nodes[range->node_count - 1]);
    if (first == NO_LAYER && last == NO_LAYER) return;
    if (first == NO_LAYER)
        for (first = last; first > 0 && !has_partner(m, !side, first - 1);) first--;
    if (last == NO_LAYER)
        for (last = first; last + 1 < others->count && !has_partner(m, !side, last + 1);) last++;
    for (int i = first; i <= last; i++)
        if (!has_partner(m, !side, i))
            join(m, first_number(m, side) + index, first_number(m, !side) + i);
}

int *group_layers(const layer_list sides[2]) {
    int count = sides[0].count + sides[1].count;
    matcher m = {sides, NEW(int, count), NULL, 0};
    for (int i = 0; i < count; i++) m.groups[i] = i;
    list_mentions(&m);
    for_each_node(&m, join_main_layers);
    for_each_node(&m, join_owners);
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < sides[side].count; i++)
            if (sides[side].items[i].is_range && sides[side].items[i].node_count)
                join_range(&m, side, i);
    for (int i = 0; i < count; i++) m.groups[i] = group_of(&m, i);
    return m.groups;
}
