/* Loading and freeing a model. */
#include "runtime/planning.h"

#include "import/script.h"

typedef struct fi__loading {
    const char *path; /* NULL if the bytes are given */
    fi__blob bytes;
    fi_model *model;
    fi__job *job; /* for the decoder's callback */
} fi__loading;

static fi_model *fi__new_model(fi__job *job) {
    const fi_options *options = job->options;
    if (options->device < FI_DEVICE_CPU)
        fi__fail(job, FI_ERROR_ARGUMENT, "%d is not a device", options->device);
    if ((unsigned)options->precision > FI_PRECISION_TF32)
        fi__fail(job, FI_ERROR_ARGUMENT, "%d is not a precision", (int)options->precision);
    if (!options->allocator.allocate != !options->allocator.release)
        fi__fail(job, FI_ERROR_ARGUMENT, "an allocator needs both of its functions");
    fi__arena memory = FI__ZERO;
    fi_model *model = FI__KEEP(job, &memory, fi_model, 1);
    model->memory = memory;
    model->options = *options;
    model->planner.arena = model->planner.jit.arena = model->planner.jit.records.arena =
        &model->memory;
    model->planner.blas.device = &model->planner.device;
    fi__mutex_init(&model->lock);
    fi__mutex_init(&model->plans.lock);
    fi__init_snapshot(job->snapshot = &model->snapshot, &model->memory);
    return model;
}

static const void *fi__external_file(void *user, const char *location, size_t *size) {
    const fi__loading *loader = (const fi__loading *)user;
    fi__job *job = loader->job;
    fi_model *model = loader->model;
    const fi__blob *packed = fi__weights_file(model, location);
    if (packed) return *size = packed->size, packed->bytes;
    const char *source = loader->path ? loader->path : job->options->source_path;
    fi__weights_path path = fi__locate_weights(job, source, location);
    fi__blob contents = FI__ZERO;
    const char *fault = fi__add_to_snapshot(job, path.real, &contents);
    if (fault)
        fi__fail(job, FI_ERROR_FILE, "cannot read the weights file \"%s\": %s", path.given, fault);
    fi__add_weights_file(job, model, location, contents);
    FI__PUSH_IN(job, &model->memory, model->weights_paths,
                fi__keep_string(job, &model->memory, path.given));
    *size = contents.size;
    return contents.bytes;
}

static void fi__check_onnx(fi__job *job, onnx_result result, const onnx_error *error) {
    if (result != ONNX_OK)
        fi__fail(job, result == ONNX_ERROR_MEMORY ? FI_ERROR_MEMORY : FI_ERROR_MODEL, "%s",
                 error->message);
}

static void fi__decode_model(fi__job *job, fi__loading *loader) {
    fi_model *model = loader->model;
    fi__blob onnx = loader->bytes;
    const fi_allocator *given = &model->options.allocator;
    onnx_options allocator = {given->allocate, given->release, given->user};
    onnx_error error;
    loader->job = job;
    if (onnx.size <= FI__LARGEST_SMALL_SNAPSHOT) fi__page_in(job, onnx.bytes, onnx.size);
    else fi__page_in_evictable(job, onnx);
    fi__check_onnx(job, onnx_parse(onnx.bytes, onnx.size, &allocator, &model->onnx, &error),
                   &error);
    fi__check_onnx(job, onnx_load_external(model->onnx, fi__external_file, loader, &error), &error);
    fi__finish_snapshot(job);
    fi__fetch_short_constants(job, model->onnx);
}

static void fi__read_model(fi__job *job, fi__loading *loader) {
    if (!loader->path && !loader->bytes.bytes)
        fi__fail(job, FI_ERROR_ARGUMENT, "no model was given");
    fi_model *model = loader->model = fi__new_model(job);
    fi_options *options = &model->options;
    fi__keep_options(job, &model->memory, options);

    job->subject = loader->path;
    const char *fault =
        loader->path ? fi__add_to_snapshot(job, loader->path, &loader->bytes) : NULL;
    if (fault) fi__fail(job, FI_ERROR_FILE, "%s", fault);
    loader->bytes = fi__unpack_model(job, model, loader->bytes);
    if (options->precision == FI_PRECISION_TF32) options->precision = FI_PRECISION_DEFAULT;
    fi__decode_model(job, loader);
    job->options = options; /* now with those of an engine */
}

static void fi__load_model(fi__job *job, void *data) {
    fi__loading *loader = (fi__loading *)data;
    fi__read_model(job, loader);
    fi_model *model = loader->model;
    const fi_options *options = &model->options;
    model->script = model->planner.script = fi__script_create(job, &model->memory, model->onnx);
    fi__check_tactic_rules(job, model->script);
    model->latest_inputs =
        FI__KEEP(job, &model->memory, fi_tensor, fi__input_slot_count(model->script));
    job->subject = NULL;
    const char *architecture = options->as_architecture ? options->as_architecture
                                                        : fi__variable(job, "FASTINFER_AS_ARCH");
    if (architecture && *architecture) fi__card_named(job, architecture);
    if (fi__is_on_cpu(model)) return;
    const char *checks = fi__variable(job, "FASTINFER_CHECK_PLANS");
    model->checks_plans = checks && fi__equal_strings(checks, "1");
    fi__device_scope scope;
    fi__open_device(job, &model->planner.device, options->device);
    if (architecture && *architecture) fi__run_as(job, &model->planner.device, architecture);
    fi__enter_device(job, &scope, &model->planner.device);
    fi__open_pool(job, &model->planner.pool, &model->planner.device);
    fi__undo(job);
}

static fi_model *fi__try_loading(fi__loading *loader, const fi_options *options, fi_error *error) {
    if (fi__attempt(options, error, fi__load_model, loader) == FI_OK) return loader->model;
    fi_model_free(loader->model);
    return NULL;
}

fi_model *fi_load_file(const char *path, const fi_options *options, fi_error *error) {
    fi__loading loader = {path, {NULL, 0}, NULL, NULL};
    return fi__try_loading(&loader, options, error);
}

fi_model *fi_load_memory(const void *bytes, size_t size, const fi_options *options,
                         fi_error *error) {
    fi__loading loader = {NULL, {bytes, size}, NULL, NULL};
    return fi__try_loading(&loader, options, error);
}

static void fi__check_model(fi__job *job, void *data) {
    fi__loading *loader = (fi__loading *)data;
    fi__read_model(job, loader);
    fi__check_support(job, loader->model->onnx);
}

fi_status fi_check_support(const void *bytes, size_t size, const fi_options *options,
                           fi_error *error) {
    fi__loading loader = {NULL, {bytes, size}, NULL, NULL};
    fi_status status = fi__attempt(options, error, fi__check_model, &loader);
    fi_model_free(loader.model);
    return status;
}

static void fi__clear_planner(fi__job *job, void *data) {
    fi_model *model = (fi_model *)data;
    fi__planner *planner = &model->planner;
    fi__device_scope scope;
    fi__enter_device(job, &scope, &planner->device);
    fi__unload_kernels(&planner->jit, &planner->device);
    fi__free_shared_plans(&model->plans);
    fi__close_pool(&planner->pool);
    fi__undo(job);
}

void fi_model_free(fi_model *model) {
    if (!model) return;
    if (model->planner.device.context) fi__attempt(&model->options, NULL, fi__clear_planner, model);
    fi__close_device(&model->planner.device);
    onnx_free(model->onnx);
    fi__free_snapshot(&model->snapshot);
    fi__mutex_destroy(&model->lock);
    fi__mutex_destroy(&model->plans.lock);
    fi__arena_free(&model->options, &model->memory);
}

fi_names fi_weights_paths(const fi_model *model) {
    fi_names paths = {model->weights_paths.items, model->weights_paths.count};
    return paths;
}

const fi_options *fi_model_options(const fi_model *model) { return &model->options; }

const char *fi_device_name(const fi_model *model) {
    return fi__is_on_cpu(model) ? "CPU reference" : model->planner.device.name;
}
