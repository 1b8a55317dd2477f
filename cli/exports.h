/* A profile as files for other programs to show. */
#ifndef EXPORTS_H
#define EXPORTS_H

#include "profile.h"

void write_page(FILE *to, const profile *p);  /* HTML that needs no other file */
void write_trace(FILE *to, const profile *p); /* JSON for Perfetto and chrome://tracing */

#endif
