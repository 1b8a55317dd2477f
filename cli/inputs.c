/* Settles each input's shape, and reads it or has it made up. */
#include "cli.h"

#include <string.h>

enum { UNKNOWN_RANK = -1 };

int all_input_count(const fi_model *model) {
    return fi_input_count(model) + fi_optional_input_count(model);
}

static bool is_optional(const fi_model *model, int index) { return index >= fi_input_count(model); }

const fi_tensor_info *input_info(const fi_model *model, int index) {
    return is_optional(model, index) ? fi_optional_input_info(model, index - fi_input_count(model))
                                     : fi_input_info(model, index);
}

int fed_count(const fi_model *model, const fi_tensor *inputs) {
    int count = all_input_count(model);
    while (is_optional(model, count - 1) && inputs[count - 1].type == FI_NO_TYPE) count--;
    return count;
}

/* ---- Names ---- */

/* A pattern never stands for an optional input, since old files list every weight as one. */
static bool names_input(const fi_model *model, const char *pattern, int index) {
    const char *name = input_info(model, index)->name;
    return is_optional(model, index) ? strcmp(pattern, name) == 0 : matches(pattern, name);
}

/* The value that a list of NAME:VALUE gives to an input. Its own name beats a pattern. */
static const char *value_for(const fi_model *model, fi_names pairs, int index) {
    const char *value = NULL;
    for (int i = pairs.count - 1; i >= 0; i--) {
        pair parts = split_pair(pairs.items[i]);
        if (strcmp(parts.name, input_info(model, index)->name) == 0) return parts.value;
        if (!value && names_input(model, parts.name, index)) value = parts.value;
    }
    return value;
}

static const char *inputs_text(const fi_model *model) {
    int count = all_input_count(model);
    const char **names = NEW(const char *, count);
    for (int i = 0; i < count; i++)
        names[i] =
            format("%s%s", input_info(model, i)->name, is_optional(model, i) ? " (optional)" : "");
    fi_names inputs = {names, count};
    return joined(inputs, ", ");
}

static void check_names(const fi_model *model, const char *flag, fi_names pairs) {
    int count = all_input_count(model);
    for (int p = 0; p < pairs.count; p++) {
        pair parts = split_pair(pairs.items[p]);
        if (!parts.name)
            fail_usage("%s needs an input's name and a colon before \"%s\"", flag, parts.value);
        int i = 0;
        while (i < count && !names_input(model, parts.name, i)) i++;
        if (i == count)
            fail("%s names \"%s\", but the model's inputs are: %s", flag, parts.name,
                 inputs_text(model));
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
    for (int i = 0; *symbol && i < all_input_count(model); i++) {
        const fi_tensor_info *info = input_info(model, i);
        for (int axis = 0; axis < info->rank && axis < inputs[i].rank; axis++)
            if (info->shape[axis] < 0 && strcmp(info->symbols[axis], symbol) == 0)
                return inputs[i].shape[axis];
    }
    return -1;
}

/* From --optShapes, or else from an engine. */
static fi_tensor *usual_shapes(const fi_model *model, const cli_flags *flags) {
    fi_tensor *usual = NEW(fi_tensor, all_input_count(model));
    for (int i = 0; i < all_input_count(model); i++) {
        const char *text = value_for(model, flags->usual_shapes, i);
        if (text) parse_shape(&usual[i], text);
        else usual[i].rank = fi_saved_shape(model, i, usual[i].shape);
    }
    return usual;
}

/* A named size that another input has settled prevails, unless the usual shapes show that axes of
   that name differ. */
static void take_usual_shape(const fi_model *model, fi_tensor *inputs, int index,
                             const fi_tensor *usual) {
    const fi_tensor_info *info = input_info(model, index);
    fi_tensor taken = usual[index];
    for (int axis = 0; axis < taken.rank && axis < info->rank; axis++) {
        int64_t size = size_of_symbol(model, inputs, info->symbols[axis]);
        if (size >= 0 && size_of_symbol(model, usual, info->symbols[axis]) == taken.shape[axis])
            taken.shape[axis] = size;
    }
    taken.type = info->type;
    inputs[index] = taken;
}

static void infer_shape(const fi_model *model, fi_tensor *inputs, int index) {
    const fi_tensor_info *info = input_info(model, index);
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
    fi_tensor *reshaped = NEW(fi_tensor, all_input_count(model));
    check_names(model, flag, shapes);
    for (int i = 0; i < all_input_count(model); i++) {
        const char *shape = value_for(model, shapes, i);
        reshaped[i] = inputs[i];
        if (!shape) continue;
        reshaped[i].type = input_info(model, i)->type;
        parse_shape(&reshaped[i], shape);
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

/* NULL for an optional input whose file is not there. */
static const char **paths_in(const fi_model *model, const char *folder) {
    int count = all_input_count(model);
    const char **paths = NEW(const char *, count);
    for (int i = 0; folder && i < count; i++) {
        const char *path = npy_path(folder, input_info(model, i)->name);
        if (!is_optional(model, i) || file_exists(path)) paths[i] = path;
    }
    check_paths_differ(model, input_info, count, paths);
    return paths;
}

/* A misnamed file would otherwise leave an optional input at its default, with no sign. */
static void note_stray_files(const fi_model *model, const char *folder) {
    const char **paths = paths_in(model, folder);
    fi_names files = files_in(folder);
    for (int f = 0, count = all_input_count(model); f < files.count; f++) {
        int i = 0;
        while (i < count && !(paths[i] && strcmp(paths[i], files.items[f]) == 0)) i++;
        if (i == count) note("%s is not named after any input, and is ignored", files.items[f]);
    }
}

/* NULL for an input that has no file. */
static const char **input_paths(const fi_model *model, const cli_flags *flags) {
    const char **paths = paths_in(model, flags->input_dir);
    for (int i = 0; i < all_input_count(model); i++) {
        const char *named = value_for(model, flags->input_files, i);
        if (named) paths[i] = named;
    }
    return paths;
}

/* ---- All together ---- */

/* With what --shapes and a .npy file say of it. */
static fi_tensor begin_input(const fi_model *model, const cli_flags *flags, int index,
                             const char *path) {
    const fi_tensor_info *info = input_info(model, index);
    const char *shape = value_for(model, flags->shapes, index);
    fi_tensor tensor;
    memset(&tensor, 0, sizeof tensor);
    if (is_optional(model, index) && !path && !shape &&
        !value_for(model, flags->usual_shapes, index))
        return tensor;
    if (!path && flags->command == RUN)
        fail_usage("run needs --inputDir=DIR or --loadInputs, for input \"%s\"", info->name);
    tensor.type = info->type;
    tensor.rank = UNKNOWN_RANK;
    if (shape) parse_shape(&tensor, shape);
    if (path && matches("*.npy", path)) read_npy_input(&tensor, info->name, path);
    return tensor;
}

input_set gather_inputs(const fi_model *model, const cli_flags *flags) {
    check_names(model, "--shapes", flags->shapes);
    check_names(model, "--optShapes", flags->usual_shapes);
    check_names(model, "--loadInputs", flags->input_files);
    if (flags->input_dir) note_stray_files(model, flags->input_dir);
    int count = all_input_count(model);
    const char **paths = input_paths(model, flags);
    const fi_tensor *usual = usual_shapes(model, flags);
    input_set inputs = {NEW(fi_tensor, count), NEW(bool, count)};

    for (int i = 0; i < count; i++) inputs.tensors[i] = begin_input(model, flags, i, paths[i]);
    for (int i = 0; i < count; i++)
        if (inputs.tensors[i].rank == UNKNOWN_RANK)
            take_usual_shape(model, inputs.tensors, i, usual);
    for (int i = 0; i < count; i++) {
        fi_tensor *tensor = &inputs.tensors[i];
        if (tensor->rank == UNKNOWN_RANK) infer_shape(model, inputs.tensors, i);
        if (paths[i] && !tensor->data) read_raw_input(tensor, input_info(model, i)->name, paths[i]);
        inputs.is_made_up[i] = !paths[i] && tensor->type != FI_NO_TYPE;
    }
    make_up_values(model, &inputs);
    return inputs;
}
