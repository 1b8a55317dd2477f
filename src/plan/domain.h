/* A plan's domain: the sizes that it serves. */
#ifndef FI__DOMAIN_H
#define FI__DOMAIN_H

#include "base/size.h"

/* One of the numbers that a segment starts from, such as an axis of an input. It is *free* within
   its bounds, unless it follows from others. */
typedef struct fi__unknown {
    int64_t value; /* that it is planned with */
    fi__interval bounds;
    int twin;     /* an earlier one that it equals, or -1 */
    bool is_tied; /* it equals `tie`, a kept polynomial of free ones */
    fi__size tie;
} fi__unknown;

typedef FI__ARRAY(fi__unknown) fi__unknowns;

static inline bool fi__is_free(const fi__unknown *unknown) {
    return unknown->twin < 0 && !unknown->is_tied;
}

/* Whether each has just one value. */
static inline bool fi__is_exact(fi__unknowns unknowns) {
    FI__EACH (fi__unknown, unknown, unknowns)
        if (unknown->bounds.least < unknown->bounds.most) return false;
    return true;
}

typedef struct fi__domain {
    fi__unknowns unknowns;
    fi__size_guards guards;
    fi__recording recording; /* of the ties, the guards, and then all that the plan computes */
    int ties_end;
} fi__domain;

/* A size for each unknown. */
FI__LIB const fi__size *fi__declare_unknowns(fi__job *job, fi__tape *tape, fi__unknowns unknowns);
/* Ties those that a guard has made equal to a polynomial of others, as the length of a mask is to
   those of a cache and the new tokens. Returns whether there are any. */
FI__LIB bool fi__find_ties(fi__job *job, fi__arena *arena, fi__unknowns unknowns,
                           const fi__size *sizes);
/* Fills in `domain`, in `arena`. The tape may have no further guard, and its job may be over. */
FI__LIB void fi__keep_domain(fi__job *job, fi__arena *arena, fi__unknowns unknowns,
                             const fi__tape *tape, fi__domain *domain);

/* Gives those that are not free the `variables` that follow. `values` is room for the recording's,
   here and below. */
FI__LIB void fi__follow_ties(const fi__domain *domain, int64_t *variables, int64_t *values);
FI__LIB bool fi__admits(const fi__domain *domain, const int64_t *variables, int64_t *values);
FI__LIB bool fi__was_planned_with(const fi__domain *domain, const int64_t *variables);

/* Such as "s1 in 17..32, s3 = s1", or "fixed sizes". In scratch memory. */
FI__LIB const char *fi__unknowns_text(fi__job *job, fi__unknowns unknowns);
FI__LIB const char *fi__guard_text(fi__job *job, const fi__size_guard *guard);

#endif
