/* A timed report with what people need to read it: labels, modules and findings. */
#ifndef PROFILE_H
#define PROFILE_H

#include "cli.h"

enum { NO_LAUNCH = -1 };

typedef struct finding {
    const char *text; /* plain sentences, which may quote names from the model */
    int launch;       /* the one that it concerns, or NO_LAUNCH */
} finding;

/* Names are as the model has them, and so may hold any bytes. */
typedef struct profile {
    const char *model_path;
    const char *precision; /* such as "fp16" */
    fi_model *model;
    const fi_report *report;
    const char **labels; /* for each launch: the name of its main node, or its own if it has none */
    const char **modules;    /* for each launch: its label before the last `/`, or "" */
    double sum_ms;           /* of the launches */
    const finding *findings; /* the weightiest first */
    int finding_count;
} profile;

/* ---- profile.c ---- */

profile describe_profile(const char *model_path, fi_model *model, const fi_report *report);
/* The node that does most of the launch's work, such as the Conv of Conv+Add+Relu, or NULL. */
const fi_node_info *main_node(const fi_model *model, const fi_launch_info *launch);
double limit_fraction(const fi_launch_info *launch); /* from 0 to 1; 0 where no limit is known */
bool is_compute_bound(const fi_launch_info *launch); /* and not bound by memory */
const char *operand_text(const fi_operand_info *operand); /* such as "float16 1x3x96x96" */

bool is_bound_by_host(const fi_report *report);
fi_names node_names(const fi_model *model, const fi_launch_info *launch);
fi_names pinned_names(const profile *p);
const char *layer_name(const profile *p, int launch); /* its nodes, as TensorRT joins them */
const char *percent_text(double fraction);
const char *amount_text(double amount, const char *unit); /* such as "1.23 GFLOP" */

/* ---- findings.c ---- */

void add_findings(profile *p);

/* ---- tables.c: where the time goes ---- */

void print_breakdown(const profile *p, int top); /* by launch, operator and module */
void print_findings(const profile *p);

/* ---- details.c: a plan, timed or not ---- */

void print_plan_totals(const profile *p);
void print_details(const profile *p, const cli_flags *flags); /* of the launches that they name */

/* ---- report.c: JSON ---- */

void export_launches(const char *path, const profile *p, bool timed);
void write_profile(FILE *file, const profile *p); /* in trtexec's format */
void export_summary(const char *path, const profile *p, double build_seconds);

/* ---- summary.c: whole runs, in trtexec's formats. There is a report for each stream. ---- */

void print_summary(const fi_report *reports, const cli_flags *flags);
void print_trtexec_profile(const profile *p);
void export_times(const char *path, const fi_report *reports, const cli_flags *flags);

#endif
