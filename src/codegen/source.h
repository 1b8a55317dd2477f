/* From a completed design to CUDA text. */
#ifndef FI__SOURCE_H
#define FI__SOURCE_H

#include "codegen/design.h"

/* A name for the function of a completed design, such as "conv_mma_add_max_0f3a9c71". Layers share
   kernels, so it tells only what the text does. */
FI__LIB const char *fi__design_symbol(const fi__design *d);
/* The text of a completed design, in scratch memory. */
FI__LIB const char *fi__design_text(const fi__design *d, const char *symbol);

#endif
