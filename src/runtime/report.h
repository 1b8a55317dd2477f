/* A report in the making, shared by the files that describe a run and that time it. */
#ifndef FI__REPORT_H
#define FI__REPORT_H

#include "runtime/runtime.h"

typedef struct fi__reporter {
    fi__request request;
    fi_report *report;
    FI__ARRAY(fi_launch_info) launches; /* these two are the report's */
    fi_fate *fates;
    const fi__card *card; /* NULL unless it is timed on a GPU */
} fi__reporter;

FI__LIB fi__reporter fi__new_reporter(fi_context *context, const fi_tensor *inputs, int input_count,
                                      fi_report *report);
/* Empties the report, and checks the inputs. */
FI__LIB void fi__begin_report(fi__job *job, fi__reporter *reporter, bool needs_data);
/* The result is valid until the next entry is added. */
FI__LIB fi_launch_info *fi__add_entry(fi__job *job, fi__reporter *reporter, const fi__ints *nodes,
                                      const char *tactic, const fi__work *work);
FI__LIB void fi__add_fates(fi__reporter *reporter, fi__fates fates);
FI__LIB void fi__describe_plan(fi__job *job, fi__reporter *reporter, const fi__plan *plan,
                               int calls);

#endif
