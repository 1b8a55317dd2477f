/* A report in the making, shared by the files that describe a run and that time it. */
#ifndef FI__REPORT_H
#define FI__REPORT_H

#include "runtime/runtime.h"

typedef struct fi__reporter {
    fi__request request;
    fi_report *report;
    FI__ARRAY(fi_launch_info) launches; /* these two are the report's */
    fi_fate *fates;
    const fi__card *card;          /* NULL unless it is timed on a GPU */
    FI__ARRAY(fi_wait_info) waits; /* the report's */
    int *wait_places;              /* by node plus 1: its place among those, plus 1 */
    bool has_later_segments;
} fi__reporter;

FI__LIB fi__reporter fi__new_reporter(fi_context *context, const fi_tensor *inputs, int input_count,
                                      fi_report *report);
/* Empties the report, and checks the inputs. */
FI__LIB void fi__begin_report(fi__job *job, fi__reporter *reporter, bool needs_data);
/* The result is valid until the next entry is added. */
FI__LIB fi_launch_info *fi__add_entry(fi__job *job, fi__reporter *reporter, const fi__ints *nodes,
                                      const char *tactic, const fi__work *work);
FI__LIB void fi__add_fates(fi__reporter *reporter, fi__fates fates);
/* Whatever it waits for. NULL is allowed. */
FI__LIB void fi__describe_continuation(fi__job *job, fi__reporter *reporter,
                                       const fi__continuation *continuation, int calls);
FI__LIB void fi__describe_plan(fi__job *job, fi__reporter *reporter, const fi__plan *plan,
                               int calls);

/* ---- pins.c ---- */

/* Call it when the run has been described. It uses the GPU if the run did. */
FI__LIB void fi__find_pins(fi__job *job, fi__reporter *reporter, const fi__card *card);

#endif
