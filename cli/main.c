#include "cli.h"

#include <stdlib.h>

void quit(int status) {
    close_sessions();
    free_allocations();
    exit(status);
}

static int carry_out(const cli_flags *flags) {
    switch (flags->command) {
    case RUN: return run(flags);
    case INSPECT: return inspect(flags);
    case VERIFY: return verify(flags);
    case DIFF: return diff(flags);
    default: return measure(flags);
    }
}

int main(int argc, char **argv) {
    argv = start_program(&argc, argv);
    cli_flags flags = parse_flags(argc, argv);
    int status = carry_out(&flags);
    close_file(stdout, "standard output");
    quit(status);
}
