/* Named ranges for Nsight. NVTX has no library to link: a tool that wants ranges names one of its
   own in the environment, and that fills in the program's tables of functions. */
#ifndef FI__NVTX_H
#define FI__NVTX_H

#include "base/job.h"

/* Whether a tool is listening. The first call in the process attaches it. */
FI__LIB bool fi__wants_ranges(void);
/* Only if a tool is listening. The range ends when `cleanup` is undone. */
FI__LIB void fi__begin_range(fi__job *job, fi__cleanup *cleanup, const char *label);

#endif
