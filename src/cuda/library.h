/* NVIDIA's libraries, found and opened at run time. */
#ifndef FI__LIBRARY_H
#define FI__LIBRARY_H

#include "base/job.h"
#include "cuda/abi.h"

#define FI__FUNCTION_POINTER(name, parameters) int(*name) parameters;

/* Each fills a struct that opens with the function pointers of its list in abi.h. */
FI__LIB void fi__load_driver(fi__job *job, void *functions);
FI__LIB void fi__load_compiler(fi__job *job, void *functions);
FI__LIB void fi__load_cublaslt(fi__job *job, void *functions);

#endif
