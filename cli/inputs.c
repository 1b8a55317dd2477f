/* Settles each input's shape, and reads it or has it made up. */
#include "cli.h"

#include <string.h>

enum { UNKNOWN_RANK = -1 };

int first_state(const fi_model *model) {
    return fi_input_count(model) + fi_optional_input_count(model);
}

int all_input_count(const fi_model *model) { return first_state(model) + fi_state_count(model); }

static bool is_state(const fi_model *model, int index) { return index >= first_state(model); }

/* A state need not be given either. */
static bool is_optional(const fi_model *model, int index) { return index >= fi_input_count(model); }

const char *input_kind(const fi_model *model, int index) {
    return is_state(model, index) ? "state" : is_optional(model, index) ? "optional" : "input";
}

const fi_tensor_info *input_info(const fi_model *model, int index) {
    if (is_state(model, index)) return fi_state_info(model, index - first_state(model));
    return is_optional(model, index) ? fi_optional_input_info(model, index - fi_input_count(model))
                                     : fi_input_info(model, index);
}

int fed_count(const fi_model *model, const fi_tensor *inputs) {
    int count = all_input_count(model);
    while (is_optional(model, count - 1) && inputs[count - 1].type == FI_NO_TYPE) count--;
    return count;
}

/* ---- Names ---- */

static const char *inputs_text(const fi_model *model) {
    int count = all_input_count(model);
    const char **names = NEW(const char *, count);
    for (int i = 0; i < count; i++) {
        names[i] = input_info(model, i)->name;
        if (is_optional(model, i)) names[i] = format("%s (%s)", names[i], input_kind(model, i));
    }
    fi_names inputs = {names, count};
    return joined(inputs, ", ");
}

static lookup input_names(const fi_model *model) {
    const char **names = NEW(const char *, all_input_count(model));
    for (int i = 0; i < all_input_count(model); i++) names[i] = input_info(model, i)->name;
    return new_lookup(names, all_input_count(model));
}

/* A pattern never stands for an optional input, since old files list every weight as one. Returns
   whether any input matches. */
static bool give_to_matches(const fi_model *model, pair parts, const char **values) {
    bool has_match = false;
    for (int i = 0; strchr(parts.name, '*') && i < all_input_count(model); i++) {
        if (is_optional(model, i) && !is_state(model, i)) continue;
        if (!matches(parts.name, input_info(model, i)->name)) continue;
        values[i] = parts.value;
        has_match = true;
    }
    return has_match;
}

/* What a list of NAME:VALUE gives to each input, or NULL. Its own name beats a pattern, and
   otherwise the last wins. */
static const char **values_by_input(const fi_model *model, const char *flag, fi_names pairs) {
    int count = all_input_count(model);
    const char **values = NEW(const char *, count), **matched = NEW(const char *, count);
    lookup names = input_names(model);
    for (int p = 0; p < pairs.count; p++) {
        pair parts = split_file_pair(pairs.items[p]);
        if (!parts.name)
            fail_usage("%s needs an input's name and a colon before \"%s\"", flag, parts.value);
        int named = position_of(names, parts.name);
        if (named >= 0) values[named] = parts.value;
        if (!give_to_matches(model, parts, matched) && named < 0)
            fail("%s names \"%s\", but the model's inputs are: %s", flag, parts.name,
                 inputs_text(model));
    }
    for (int i = 0; i < count; i++)
        if (!values[i]) values[i] = matched[i];
    return values;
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

/* The sizes that named axes have in a list of tensors. Axes are numbered through all the inputs,
   FI_MAX_RANK to each, and of those with one name the first that has a shape decides. */
typedef struct named_sizes {
    const fi_tensor *tensors;
    lookup symbols;
    int *deciding_axes; /* at the position of each symbol; -1 while there is none */
} named_sizes;

/* To be called once an input has its shape. */
static void settle_sizes(named_sizes *sizes, const fi_model *model, int index) {
    const fi_tensor_info *info = input_info(model, index);
    for (int axis = 0; axis < info->rank && axis < sizes->tensors[index].rank; axis++) {
        if (info->shape[axis] >= 0 || !*info->symbols[axis]) continue;
        int *deciding = &sizes->deciding_axes[position_of(sizes->symbols, info->symbols[axis])];
        int number = index * FI_MAX_RANK + axis;
        if (*deciding < 0 || number < *deciding) *deciding = number;
    }
}

static named_sizes sizes_in(const fi_model *model, const fi_tensor *tensors) {
    int axis_count = all_input_count(model) * FI_MAX_RANK;
    const char **symbols = NEW(const char *, axis_count);
    int *deciding_axes = NEW(int, axis_count);
    for (int number = 0; number < axis_count; number++) {
        const fi_tensor_info *info = input_info(model, number / FI_MAX_RANK);
        if (number % FI_MAX_RANK < info->rank)
            symbols[number] = info->symbols[number % FI_MAX_RANK];
        deciding_axes[number] = -1;
    }
    named_sizes sizes = {tensors, new_lookup(symbols, axis_count), deciding_axes};
    for (int i = 0; i < all_input_count(model); i++) settle_sizes(&sizes, model, i);
    return sizes;
}

/* Of one of the model's symbols, or -1 if no input has settled it. */
static int64_t size_of_symbol(const named_sizes *sizes, const char *symbol) {
    int number = sizes->deciding_axes[position_of(sizes->symbols, symbol)];
    return number < 0 ? -1 : sizes->tensors[number / FI_MAX_RANK].shape[number % FI_MAX_RANK];
}

/* From --optShapes, or else from an engine. */
static fi_tensor *usual_shapes(const fi_model *model, const char **texts) {
    fi_tensor *usual = NEW(fi_tensor, all_input_count(model));
    for (int i = 0; i < all_input_count(model); i++) {
        if (texts[i]) parse_shape(&usual[i], texts[i]);
        else usual[i].rank = fi_saved_shape(model, i, usual[i].shape);
    }
    return usual;
}

/* A named size that another input has settled prevails, unless the usual shapes show that axes of
   that name differ. */
static fi_tensor usual_input(const fi_model *model, int index, const named_sizes *settled,
                             const named_sizes *usual) {
    const fi_tensor_info *info = input_info(model, index);
    fi_tensor taken = usual->tensors[index];
    for (int axis = 0; axis < taken.rank && axis < info->rank; axis++) {
        int64_t size = size_of_symbol(settled, info->symbols[axis]);
        if (size >= 0 && size_of_symbol(usual, info->symbols[axis]) == taken.shape[axis])
            taken.shape[axis] = size;
    }
    taken.type = info->type;
    return taken;
}

static void infer_shape(fi_tensor *tensor, const fi_tensor_info *info, const named_sizes *settled) {
    if (info->rank < 0)
        fail("input \"%s\" has no declared shape: give --shapes or --inputDir", info->name);
    bool is_guessed = false;
    for (int axis = 0; axis < info->rank; axis++) {
        int64_t size = info->shape[axis];
        if (size < 0) size = size_of_symbol(settled, info->symbols[axis]);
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
    const char **texts = values_by_input(model, flag, shapes);
    for (int i = 0; i < all_input_count(model); i++) {
        reshaped[i] = inputs[i];
        if (!texts[i]) continue;
        reshaped[i].type = input_info(model, i)->type;
        parse_shape(&reshaped[i], texts[i]);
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
static void note_stray_files(const char *folder, lookup paths) {
    fi_names files = files_in(folder);
    for (int f = 0; f < files.count; f++)
        if (position_of(paths, files.items[f]) < 0)
            note("%s is not named after any input, and is ignored", files.items[f]);
}

/* NULL for an input that has no file. */
static const char **input_paths(const fi_model *model, const cli_flags *flags) {
    int count = all_input_count(model);
    const char **named = values_by_input(model, "--loadInputs", flags->input_files);
    const char **paths = paths_in(model, flags->input_dir);
    if (flags->input_dir) note_stray_files(flags->input_dir, new_lookup(paths, count));
    for (int i = 0; i < count; i++)
        if (named[i]) paths[i] = named[i];
    return paths;
}

const fi_tensor *next_inputs(const fi_model *model, const fi_tensor *inputs, const char *folder) {
    int count = all_input_count(model);
    fi_tensor *next = NEW(fi_tensor, count);
    for (int i = 0; i < first_state(model); i++) next[i] = inputs[i];
    if (!folder) return next;
    if (!file_exists(folder)) fail("there is no folder %s, for that step's inputs", folder);
    const char **paths = paths_in(model, folder);
    note_stray_files(folder, new_lookup(paths, count));
    for (int i = 0; i < count; i++)
        if (paths[i] && file_exists(paths[i]))
            next[i] = read_npy(paths[i], input_info(model, i)->type);
    return next;
}

/* ---- All together ---- */

/* With what --shapes and a .npy file say of it. */
static fi_tensor begin_input(const fi_tensor_info *info, const cli_flags *flags, const char *shape,
                             const char *path) {
    fi_tensor tensor;
    memset(&tensor, 0, sizeof tensor);
    if (!path && flags->command == RUN)
        fail_usage("run needs --inputDir=DIR or --loadInputs, for input \"%s\"", info->name);
    tensor.type = info->type;
    tensor.rank = UNKNOWN_RANK;
    if (shape) parse_shape(&tensor, shape);
    if (path && matches("*.npy", path)) read_npy_input(&tensor, info->name, path);
    return tensor;
}

input_set gather_inputs(const fi_model *model, const cli_flags *flags) {
    int count = all_input_count(model);
    const char **shapes = values_by_input(model, "--shapes", flags->shapes);
    const char **usual_texts = values_by_input(model, "--optShapes", flags->usual_shapes);
    const char **paths = input_paths(model, flags);
    named_sizes usual = sizes_in(model, usual_shapes(model, usual_texts));
    input_set inputs = {NEW(fi_tensor, count), NEW(bool, count)};

    for (int i = 0; i < count; i++) {
        /* A step's other shapes, such as its mask's, fit only the cache that it was saved with. */
        bool is_saved = is_state(model, i) && flags->command != RUN && usual.tensors[i].rank >= 0;
        if (!is_optional(model, i) || paths[i] || shapes[i] || usual_texts[i] || is_saved)
            inputs.tensors[i] = begin_input(input_info(model, i), flags, shapes[i], paths[i]);
    }
    named_sizes settled = sizes_in(model, inputs.tensors);
    for (int i = 0; i < count; i++) {
        if (inputs.tensors[i].rank != UNKNOWN_RANK) continue;
        inputs.tensors[i] = usual_input(model, i, &settled, &usual);
        settle_sizes(&settled, model, i);
    }
    for (int i = 0; i < count; i++) {
        fi_tensor *tensor = &inputs.tensors[i];
        if (tensor->rank == UNKNOWN_RANK) infer_shape(tensor, input_info(model, i), &settled);
        settle_sizes(&settled, model, i);
        if (paths[i] && !tensor->data) read_raw_input(tensor, input_info(model, i)->name, paths[i]);
        inputs.is_made_up[i] = !paths[i] && tensor->type != FI_NO_TYPE;
    }
    make_up_values(model, &inputs);
    return inputs;
}
