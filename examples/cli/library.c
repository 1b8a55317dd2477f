/* The one file that compiles fastinfer itself. */
#define FASTINFER_IMPLEMENTATION
#include "fastinfer.h"
