/* Finds names in a list by binary search, since a model may have thousands of inputs. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>

static int compare_entries(const void *left, const void *right) {
    const lookup_entry *a = (const lookup_entry *)left, *b = (const lookup_entry *)right;
    int order = strcmp(a->name, b->name);
    return order ? order : a->position - b->position;
}

lookup new_lookup(const char *const *names, int count) {
    lookup sorted = {NEW(lookup_entry, count), 0};
    for (int i = 0; i < count; i++) {
        lookup_entry entry = {names[i], i};
        if (entry.name) sorted.entries[sorted.count++] = entry;
    }
    qsort(sorted.entries, (size_t)sorted.count, sizeof(lookup_entry), compare_entries);
    return sorted;
}

int position_of(lookup sorted, const char *name) {
    int low = 0, high = sorted.count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (strcmp(sorted.entries[middle].name, name) < 0) low = middle + 1;
        else high = middle;
    }
    bool is_found = low < sorted.count && strcmp(sorted.entries[low].name, name) == 0;
    return is_found ? sorted.entries[low].position : -1;
}
