/* The commands and flags, from which both the parser and --help work. */
#ifndef FLAG_TABLE_H
#define FLAG_TABLE_H

#include "cli.h"

enum {
    TIMED = BENCH | PROFILE,
    COMPUTING = RUN | TIMED | VERIFY,
    WITH_MODEL = COMPUTING | INSPECT,
    ANY = WITH_MODEL | DIFF
};

typedef struct command_row {
    const char *name, *operands;
    cli_command command;
    const char *help;
} command_row;

/* Each kind of flag has its own type of field. */
typedef enum flag_kind {
    SWITCH_FLAG, /* bool */
    TEXT_FLAG,   /* const char * */
    EXPORT_FLAG, /* const char *: a file to write */
    LIST_FLAG,   /* fi_names, of names with no quotes; it grows if the flag is repeated */
    PAIRS_FLAG,  /* the same, of texts for split_pair */
    AMOUNT_FLAG, /* double */
    COUNT_FLAG,  /* int */
    SEED_FLAG,   /* uint64_t */
    DEVICE_FLAG, /* int */
    /* These have no field. */
    USUAL_FLAG,   /* asks for what happens anyway */
    RENAMED_FLAG, /* stands for the flag that its help names */
    IGNORED_FLAG, /* means nothing here, which its help explains in a note */
    REFUSED_FLAG, /* cannot be honoured, which its help explains in an error */
    HEADING
} flag_kind;

typedef struct flag_row {
    const char *name;
    const char *value; /* such as "=FILE"; a list that has "[=NODES]" stands alone for `*` */
    flag_kind kind;
    int commands;
    size_t field;
    const char *help;
} flag_row;

/* Each ends with a NULL name. */
extern const command_row command_table[];
extern const flag_row flag_table[];

const char *default_of(const flag_row *flag); /* or NULL */
const char *command_names(int commands);      /* such as "bench, profile" */
void print_help(int commands);

#endif
