/* Once a large model's files have changed, its weights cannot be packed in any new way. */
#ifndef FI__RESIDENT_H
#define FI__RESIDENT_H

#include "tactics/tactics.h"

/* Narrows the candidates to those that need the least that is not on the GPU already. */
FI__LIB void fi__keep_to_resident_weights(fi__lowering *l, const fi__group *group,
                                          fi__choices *choices);

#endif
