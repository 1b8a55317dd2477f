/* The states that a context holds. A list of inputs ends with the values that they start from. */
#include "cli.h"

#include <string.h>

void bind_states(fi_options *options, const cli_flags *flags) {
    fi_state_binding *bindings = NEW(fi_state_binding, flags->states.count);
    for (int i = 0; i < flags->states.count; i++) {
        pair parts = split_pair(flags->states.items[i]);
        if (!parts.name || !*parts.name || !*parts.value)
            fail_usage("--state needs INPUT:OUTPUT, not \"%s\"", flags->states.items[i]);
        bindings[i].input = parts.name;
        bindings[i].output = unquoted(parts.value);
    }
    options->state_bindings = bindings;
    options->state_binding_count = flags->states.count;
    options->holds_kv_cache = flags->kv_cache;
}

void reset_states(const session *s) {
    if (fi_state_count(s->model)) check(fi_reset_state(s->context, &last_error));
}

void set_states(const session *s, const fi_tensor *inputs) {
    const fi_tensor *values = inputs + first_state(s->model);
    for (int i = 0; i < fi_state_count(s->model); i++)
        if (values[i].type != FI_NO_TYPE)
            check(fi_set_state(s->context, i, &values[i], &last_error));
}

void write_states(const session *s, const char *folder) {
    int count = fi_state_count(s->model);
    const char **paths = npy_paths(s->model, fi_state_info, count, folder);
    create_folder(folder);
    for (int i = 0; i < count; i++) {
        fi_tensor value;
        memset(&value, 0, sizeof value);
        check(fi_get_state(s->context, i, &value, &last_error));
        if (value.type == FI_NO_TYPE) {
            note("state \"%s\" has no value, and gets no file", fi_state_info(s->model, i)->name);
            continue;
        }
        value.data = allocate(fi_tensor_bytes(&value), 1);
        check(fi_get_state(s->context, i, &value, &last_error));
        write_npy(paths[i], &value);
    }
}
