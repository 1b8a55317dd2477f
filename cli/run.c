/* The run command: one run, or several steps of a loop. */
#include "cli.h"

#include <stdlib.h>

/* Each step has a numbered folder for its outputs and, if the first has, for its inputs. */
static cli_flags flags_of_step(const cli_flags *flags, int step) {
    cli_flags own = *flags;
    if (flags->steps == UNSET) return own;
    if (flags->input_dir && file_exists(format("%s/0", flags->input_dir)))
        own.input_dir = format("%s/%d", flags->input_dir, step);
    else if (step) own.input_dir = NULL;
    if (flags->output_dir) own.output_dir = format("%s/%d", flags->output_dir, step);
    if (step < flags->steps - 1) own.output_file = NULL;
    return own;
}

int run(const cli_flags *flags) {
    fi_options options = options_of(flags);
    session *s = open_session(flags, &options);
    if (flags->state_dir && !fi_state_count(s->model))
        fail_usage("--stateDir needs a model that holds state: give --kvCache or --state");
    cli_flags own = flags_of_step(flags, 0);
    const fi_tensor *inputs = first_run(s, &own);
    deliver_outputs(s, &own);
    for (int step = 1; step < flags->steps; step++) {
        own = flags_of_step(flags, step);
        inputs = next_inputs(s->model, inputs, own.input_dir);
        fi_status status = try_step(s, inputs);
        if (status != FI_OK) note("step %d failed", step);
        check(status);
        deliver_outputs(s, &own);
    }
    if (flags->state_dir) write_states(s, flags->state_dir);
    save_build(s, flags);
    return EXIT_SUCCESS;
}
