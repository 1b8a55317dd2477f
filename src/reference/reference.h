/* Each primitive on the CPU. It is the oracle and the constant folder, so it stays plain: every
   node is computed whole, row-major, in its own type, with float64 for sums. */
#ifndef FI__REFERENCE_H
#define FI__REFERENCE_H

#include "graph/graph.h"

/* One node, from each input's elements. Returns a block of scratch memory. */
FI__LIB const void *fi__reference_node(fi__job *job, fi__value node, const void *const *in);
/* The same into `out`. Maps and indexing allocate nothing. */
FI__LIB void fi__reference_into(fi__job *job, fi__value node, const void *const *in, void *out);

/* The elements of a value that `is_constant`, valid until the job ends and perhaps unaligned.
   It pins them, and its count. Fails if they would take too long to compute. */
FI__LIB const void *fi__evaluate_constant(fi__job *job, fi__value value);
/* The same as the bits of each fi__number, which are formulas where it is arithmetic on a few
   sizes, such as a chain of Shape, Gather and Concat. What is more than that it pins. */
FI__LIB const fi__size *fi__evaluate_sizes(fi__job *job, fi__value value);
/* The same with no guard and at little cost, or else NULL. */
FI__LIB const fi__size *fi__try_evaluate_sizes(fi__job *job, fi__value value);

/* Reads each INPUT from slots[its slot], and points slots[each output's slot] at a copy in scratch
   memory. Skips dead nodes, and frees each tensor after its last use. If `seconds` is not NULL,
   each node's processor time is added to seconds[its id]. */
FI__LIB void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds);

#endif
