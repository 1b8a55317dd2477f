#include "totals.h"

#include <stdlib.h>
#include <string.h>

void add_to_total(totals *all, const char *name, double amount) {
    all->items = (total *)with_room_for_one_more(all->items, all->count, sizeof(total));
    total item = {name, amount, 1};
    all->items[all->count++] = item;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const total *)a)->name, ((const total *)b)->name);
}

static int compare_amounts(const void *a, const void *b) {
    double x = ((const total *)a)->amount, y = ((const total *)b)->amount;
    return x == y ? compare_names(a, b) : x < y ? 1 : -1;
}

void settle_totals(totals *all) {
    if (!all->count) return;
    qsort(all->items, (size_t)all->count, sizeof(total), compare_names);
    total *last = all->items;
    for (const total *item = last + 1; item < all->items + all->count; item++) {
        if (compare_names(last, item) != 0) {
            *++last = *item;
        } else {
            last->amount += item->amount;
            last->count += item->count;
        }
    }
    all->count = (int)(last - all->items) + 1;
    qsort(all->items, (size_t)all->count, sizeof(total), compare_amounts);
}
