/* Settles each input's shape, and reads it or has it made up. */
#include "cli.h"

#include <string.h>

enum { UNKNOWN_RANK = -1 };

/* The value that a list of NAME:VALUE gives to an input. Its own name beats a pattern. */
static const char *value_for(fi_names pairs, const char *name) {
    const char *value = NULL;
    for (int i = pairs.count - 1; i >= 0; i--) {
        pair parts = split_pair(pairs.items[i]);
        if (strcmp(parts.name, name) == 0) return parts.value;
        if (!value && matches(parts.name, name)) value = parts.value;
    }
    return value;
}

static void check_names(const fi_model *model, const char *flag, fi_names pairs) {
    int count = fi_input_count(model);
    const char **names = NEW(const char *, count);
    for (int i = 0; i < count; i++) names[i] = fi_input_info(model, i)->name;
    fi_names inputs = {names, count};
    for (int p = 0; p < pairs.count; p++) {
        pair parts = split_pair(pairs.items[p]);
        if (!parts.name)
            fail_usage("%s needs an input's name and a colon before \"%s\"", flag, parts.value);
        int i = 0;
        while (i < count && !matches(parts.name, names[i])) i++;
        if (i == count)
            fail("%s names \"%s\", but the model's inputs are: %s", flag, parts.name,
                 joined(inputs, ", "));
    }
}

/* ---- Shapes ---- */

static void parse_shape(fi_tensor *tensor, const char *text) {
    tensor->rank = 0;
    if (strcmp(text, "scalar") == 0) return;
    const char *subject = format("each size of the shape \"%s\"", text);
    for (const char *size = text;; size++) {
        if (tensor->rank == FI_MAX_RANK) fail_usage("%s has over %d axes", text, FI_MAX_RANK);
        int length = (int)strcspn(size, "x");
        tensor->shape[tensor->rank++] =
            (int64_t)parse_whole(subject, format("%.*s", length, size), INT64_MAX);
        size += length;
        if (!*size) return;
    }
}

/* The size that another input has on an axis of this name, or -1. */
static int64_t size_of_symbol(const fi_model *model, const fi_tensor *inputs, const char *symbol) {
    for (int i = 0; *symbol && i < fi_input_count(model); i++) {
        const fi_tensor_info *info = fi_input_info(model, i);
        for (int axis = 0; axis < info->rank && axis < inputs[i].rank; axis++)
            if (info->shape[axis] < 0 && strcmp(info->symbols[axis], symbol) == 0)
                return inputs[i].shape[axis];
    }
    return -1;
}

/* From `text`, or else from an engine. A named size that another input has settled overrides it. */
static void take_usual_shape(const fi_model *model, fi_tensor *inputs, int index,
                             const char *text) {
    const fi_tensor_info *info = fi_input_info(model, index);
    fi_tensor usual = inputs[index];
    if (text) parse_shape(&usual, text);
    else usual.rank = fi_saved_shape(model, index, usual.shape);
    for (int axis = 0; axis < usual.rank && axis < info->rank; axis++) {
        int64_t size = size_of_symbol(model, inputs, info->symbols[axis]);
        if (size >= 0) usual.shape[axis] = size;
    }
    inputs[index] = usual;
}

static void infer_shape(const fi_model *model, fi_tensor *inputs, int index) {
    const fi_tensor_info *info = fi_input_info(model, index);
    if (info->rank < 0)
        fail("input \"%s\" has no declared shape: give --shapes or --inputDir", info->name);
    fi_tensor *tensor = &inputs[index];
    bool is_guessed = false;
    for (int axis = 0; axis < info->rank; axis++) {
        int64_t size = info->shape[axis];
        if (size < 0) size = size_of_symbol(model, inputs, info->symbols[axis]);
        is_guessed |= size < 0;
        tensor->shape[axis] = size < 0 ? 1 : size;
    }
    tensor->rank = info->rank;
    if (is_guessed)
        note("taking the shape %s for input \"%s\"; --shapes or --inputDir gives another",
             shape_text(tensor->rank, tensor->shape), info->name);
}

fi_tensor *reshaped_inputs(const fi_model *model, const fi_tensor *inputs, const char *flag,
                           fi_names shapes) {
    fi_tensor *reshaped = NEW(fi_tensor, fi_input_count(model));
    check_names(model, flag, shapes);
    for (int i = 0; i < fi_input_count(model); i++) {
        const char *shape = value_for(shapes, fi_input_info(model, i)->name);
        reshaped[i] = inputs[i];
        if (shape) parse_shape(&reshaped[i], shape);
        if (fi_tensor_bytes(&reshaped[i]) != fi_tensor_bytes(&inputs[i])) reshaped[i].data = NULL;
    }
    return reshaped;
}

/* ---- Files ---- */

static void read_npy_input(fi_tensor *tensor, const char *name, const char *path) {
    fi_tensor read = read_npy(path, tensor->type);
    const char *held = shape_text(read.rank, read.shape);
    if (tensor->rank != UNKNOWN_RANK && strcmp(held, shape_text(tensor->rank, tensor->shape)) != 0)
        fail("--shapes gives input \"%s\" the shape %s, but %s holds %s", name,
             shape_text(tensor->rank, tensor->shape), path, held);
    *tensor = read;
}

static void read_raw_input(fi_tensor *tensor, const char *name, const char *path) {
    size_t held, needed = checked_bytes(tensor, format("input \"%s\"", name));
    tensor->data = read_file(path, &held);
    if (held != needed)
        fail("input \"%s\" is %s, which takes %zu bytes, but %s holds %zu", name,
             tensor_text(tensor), needed, path, held);
}

/* NULL for an input that has no file. */
static const char **input_paths(const fi_model *model, const cli_flags *flags) {
    int count = fi_input_count(model);
    const char **paths = flags->input_dir ? npy_paths(model, fi_input_info, count, flags->input_dir)
                                          : NEW(const char *, count);
    for (int i = 0; i < count; i++) {
        const char *name = fi_input_info(model, i)->name;
        const char *named = value_for(flags->input_files, name);
        if (named) paths[i] = named;
        if (!paths[i] && flags->command == RUN)
            fail_usage("run needs --inputDir=DIR or --loadInputs, for input \"%s\"", name);
    }
    return paths;
}

input_set gather_inputs(const fi_model *model, const cli_flags *flags) {
    check_names(model, "--shapes", flags->shapes);
    check_names(model, "--optShapes", flags->usual_shapes);
    check_names(model, "--loadInputs", flags->input_files);
    int count = fi_input_count(model);
    const char **paths = input_paths(model, flags);
    input_set inputs = {NEW(fi_tensor, count), NEW(bool, count)};

    for (int i = 0; i < count; i++) {
        const fi_tensor_info *info = fi_input_info(model, i);
        fi_tensor *tensor = &inputs.tensors[i];
        tensor->type = info->type;
        tensor->rank = UNKNOWN_RANK;
        const char *shape = value_for(flags->shapes, info->name);
        if (shape) parse_shape(tensor, shape);
        if (paths[i] && matches("*.npy", paths[i])) read_npy_input(tensor, info->name, paths[i]);
    }
    for (int i = 0; i < count; i++) {
        if (inputs.tensors[i].rank != UNKNOWN_RANK) continue;
        const char *shape = value_for(flags->usual_shapes, fi_input_info(model, i)->name);
        take_usual_shape(model, inputs.tensors, i, shape);
    }
    for (int i = 0; i < count; i++) {
        fi_tensor *tensor = &inputs.tensors[i];
        if (tensor->rank == UNKNOWN_RANK) infer_shape(model, inputs.tensors, i);
        if (paths[i] && !tensor->data)
            read_raw_input(tensor, fi_input_info(model, i)->name, paths[i]);
        inputs.is_made_up[i] = !paths[i];
    }
    make_up_values(model, &inputs);
    return inputs;
}
