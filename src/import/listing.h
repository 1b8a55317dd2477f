/* From origins to lists of ONNX nodes.

   Origins share their parts, and a part may be as large as the model: each of a chain of weights
   comes from all those before it. To list them whole would take quadratic time and space. So the
   lists of one report share a table, `listed`, which starts empty. Each has all that no earlier
   list has, and of the rest about as much again, and a few dozen more. */
#ifndef FI__LISTING_H
#define FI__LISTING_H

#include "import/script.h"

/* For qsort, of items that start with an int. */
FI__LIB int fi__compare_ints(const void *a, const void *b);
/* Both are ascending, and have nothing twice. */
FI__LIB fi__ints fi__list_steps(fi__job *job, const fi__origin *origin, fi__table *listed);
FI__LIB fi__ints fi__list_nodes(fi__job *job, const fi__script *script, const fi__origin *origin,
                                fi__table *listed);

#endif
