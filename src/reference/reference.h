/* Each primitive on the CPU. It is the oracle and the constant folder, so it stays plain: every
   node is computed whole, row-major, in its own type, with float64 for sums. */
#ifndef FI__REFERENCE_H
#define FI__REFERENCE_H

#include "graph/graph.h"

/* The elements of a value that `is_constant`, valid until the job ends and perhaps unaligned.
   Fails if they would take too long to compute. */
FI__LIB const void *fi__evaluate_constant(fi__job *job, fi__value value);

/* Reads each INPUT from slots[its slot], and points slots[each output's slot] at a copy in scratch
   memory. Skips dead nodes, and frees each tensor after its last use. If `seconds` is not NULL,
   each node's processor time is added to seconds[its id]. */
FI__LIB void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds);

#endif
