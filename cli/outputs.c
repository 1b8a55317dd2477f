/* A run's outputs, as .npy files and as trtexec shows them. */
#include "cli.h"

#include <math.h>

static void write_folder(const session *s, const char *folder) {
    int count = fi_output_count(s->model);
    const char **paths = npy_paths(s->model, fi_output_info, count, folder);
    create_folder(folder);
    for (int i = 0; i < count; i++) write_npy(paths[i], &s->outputs[i]);
}

static void print_outputs(const session *s) {
    for (int i = 0; i < fi_output_count(s->model); i++) {
        const fi_tensor *output = &s->outputs[i];
        printf("%s: (%s)\n", terminal_text(fi_output_info(s->model, i)->name),
               shape_text(output->rank, output->shape));
        for (size_t at = 0, count = element_count(output); at < count; at++) {
            if (at) putchar(' ');
            print_element(stdout, output, at);
        }
        putchar('\n');
    }
}

/* JSON has no NaN and no infinity, so those are strings. */
static void export_outputs(const session *s, const char *path) {
    FILE *file = create_file(path);
    fputc('[', file);
    for (int i = 0; i < fi_output_count(s->model); i++) {
        const fi_tensor *output = &s->outputs[i];
        fprintf(file, "%s\n {\"name\": %s, \"dimensions\": \"%s\", \"values\": [", i ? "," : "",
                json_string(fi_output_info(s->model, i)->name),
                shape_text(output->rank, output->shape));
        for (size_t at = 0, count = element_count(output); at < count; at++) {
            const char *quote = isfinite(element_at(output, at)) ? "" : "\"";
            fprintf(file, "%s%s", at ? ", " : "", quote);
            print_element(file, output, at);
            fputs(quote, file);
        }
        fputs("]}", file);
    }
    fputs("\n]\n", file);
    close_file(file, path);
}

bool wants_outputs(const cli_flags *flags) {
    return flags->output_dir || flags->output_file || flags->dump_output;
}

void deliver_outputs(const session *s, const cli_flags *flags) {
    if (flags->output_dir) write_folder(s, flags->output_dir);
    if (flags->output_file) export_outputs(s, flags->output_file);
    if (flags->dump_output) print_outputs(s);
}
