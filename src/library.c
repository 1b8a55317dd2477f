/* Compiles the shipped header, for the shared library and the command line. */
#define FASTINFER_IMPLEMENTATION
#include "fastinfer.h"
