/* Sums by name. */
#ifndef TOTALS_H
#define TOTALS_H

#include "cli.h"

typedef struct total {
    const char *name;
    double amount;
    int count;
} total;

typedef struct totals {
    total *items;
    int count;
} totals;

void add_to_total(totals *all, const char *name, double amount);
void settle_totals(totals *all); /* merges equal names, and puts the largest first */

#endif
