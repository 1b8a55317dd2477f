/* From a completed descriptor to CUDA text. */
#ifndef FI__SOURCE_H
#define FI__SOURCE_H

#include "codegen/kernel_desc.h"

/* A name for the function of a completed descriptor, such as "conv_mma_add_max_0f3a9c71". Layers
   share kernels, so it tells only what the text does. */
FI__LIB const char *fi__kernel_symbol(const fi__kernel_desc *d);
/* The text of a completed descriptor, in scratch memory. */
FI__LIB const char *fi__kernel_text(const fi__kernel_desc *d, const char *symbol);

#endif
