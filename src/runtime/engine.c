/* What a model puts into engine and tuning files, and takes from them. */
#include "runtime/runtime.h"

#include "plan/known.h"

static fi__blob fi__bytes_of(const char *string) {
    fi__blob bytes = {string, string ? strlen(string) : 0};
    return bytes;
}

static const char *fi__string_of(fi__job *job, fi__arena *arena, fi__blob bytes) {
    return (const char *)memcpy(FI__KEEP(job, arena, char, bytes.size + 1), bytes.bytes,
                                bytes.size);
}

/* ---- Records ---- */

static void fi__hold_sections(fi__job *job, fi__records *records, const fi__sections *sections,
                              fi__record_kind kind, uint64_t section_kind) {
    FI__EACH (fi__section, section, *sections) {
        fi__record record = {kind, section->number, (const char *)section->data.bytes,
                             section->data.size};
        if (section->kind == section_kind && !fi__held_record(records, kind, record.key))
            fi__hold_record(job, records, record);
    }
}

/* A record's bytes last as long as the model, so the lock is not needed while they are written. */
static void fi__put_records(fi__job *job, fi_model *model, fi__sections *sections,
                            fi__record_kind kind, uint64_t section_kind) {
    const fi__table *table = &model->planner.jit.records.by_key;
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    if (kind == FI__TUNING_RECORD) fi__record_known_tactics(job, &model->planner);
    for (size_t i = 0; i < table->capacity; i++) {
        const fi__record *record = (const fi__record *)table->entries[i].item;
        if (!record || record->kind != kind) continue;
        fi__section section = {section_kind, record->key, {NULL, 0}, {record->bytes, record->size}};
        FI__PUSH(job, *sections, section);
    }
    fi__undo(job);
}

/* ---- Options. Kernels and tuning fit only those that they were made with. ---- */

static void fi__put_option(fi__job *job, fi__sections *sections, uint64_t kind, uint64_t number,
                           const char *name, const char *data) {
    fi__section section = {kind, number, fi__bytes_of(name), fi__bytes_of(data)};
    FI__PUSH(job, *sections, section);
}

static void fi__put_names(fi__job *job, fi__sections *sections, uint64_t kind, fi_names names) {
    for (int i = 0; i < names.count; i++)
        fi__put_option(job, sections, kind, 0, names.items[i], NULL);
}

/* The scale, the means and the deviations, which lie in a row. */
#define FI__BINDING_NUMBERS_AT offsetof(fi_pixel_binding, scale)
#define FI__BINDING_NUMBERS_BYTES (9 * sizeof(float))

static void fi__put_binding(fi__job *job, fi__sections *sections, const fi_pixel_binding *binding) {
    fi__blob numbers = {(const char *)binding + FI__BINDING_NUMBERS_AT, FI__BINDING_NUMBERS_BYTES};
    fi__section section = {FI__PIXEL_BINDING_SECTION, binding->is_bgr, fi__bytes_of(binding->name),
                           numbers};
    FI__PUSH(job, *sections, section);
}

static void fi__put_options(fi__job *job, fi__sections *sections, const fi_options *options) {
    fi__put_option(job, sections, FI__PRECISION_SECTION, options->precision, NULL, NULL);
    fi__put_option(job, sections, FI__PORTABLE_SECTION, options->portable, NULL, NULL);
    if (options->fp16_sums) fi__put_option(job, sections, FI__FP16_SUMS_SECTION, 1, NULL, NULL);
    fi__put_option(job, sections, FI__NO_TUNING_SECTION, options->no_tuning, NULL, NULL);
    for (int i = 0; i < options->tactic_rule_count; i++) {
        const fi_tactic_rule *rule = &options->tactic_rules[i];
        fi__put_option(job, sections, FI__TACTIC_RULE_SECTION, rule->is_banned, rule->tactic,
                       rule->node);
    }
    fi__put_names(job, sections, FI__UNFUSED_NODE_SECTION, options->unfused_nodes);
    fi__put_names(job, sections, FI__FP32_NODE_SECTION, options->fp32_nodes);
    fi__put_names(job, sections, FI__EXTRA_OUTPUT_SECTION, options->extra_outputs);
    for (int i = 0; i < options->pixel_binding_count; i++)
        fi__put_binding(job, sections, &options->pixel_bindings[i]);
    for (int i = 0; i < options->state_binding_count; i++)
        fi__put_option(job, sections, FI__STATE_BINDING_SECTION, 0,
                       options->state_bindings[i].input, options->state_bindings[i].output);
    if (options->holds_kv_cache) fi__put_option(job, sections, FI__KV_CACHE_SECTION, 1, NULL, NULL);
}

static void fi__take_names(fi__job *job, fi__arena *arena, const fi__sections *sections,
                           uint64_t kind, fi_names *names) {
    FI__ARRAY(const char *) saved = FI__ZERO;
    if (names->count) return;
    FI__EACH (fi__section, section, *sections)
        if (section->kind == kind)
            FI__PUSH_IN(job, arena, saved, fi__string_of(job, arena, section->name));
    names->items = saved.items;
    names->count = saved.count;
}

static void fi__take_rules(fi__job *job, fi__arena *arena, const fi__sections *sections,
                           fi_options *options) {
    FI__ARRAY(fi_tactic_rule) saved = FI__ZERO;
    if (options->tactic_rule_count) return;
    FI__EACH (fi__section, section, *sections) {
        if (section->kind != FI__TACTIC_RULE_SECTION) continue;
        const char *node = section->data.size ? fi__string_of(job, arena, section->data) : NULL;
        fi_tactic_rule rule = {fi__string_of(job, arena, section->name), node, section->number > 0};
        FI__PUSH_IN(job, arena, saved, rule);
    }
    options->tactic_rules = saved.items;
    options->tactic_rule_count = saved.count;
}

static void fi__take_bindings(fi__job *job, fi__arena *arena, const fi__sections *sections,
                              fi_options *options) {
    FI__ARRAY(fi_pixel_binding) saved = FI__ZERO;
    if (options->pixel_binding_count) return;
    FI__EACH (fi__section, section, *sections) {
        if (section->kind != FI__PIXEL_BINDING_SECTION) continue;
        if (section->data.size != FI__BINDING_NUMBERS_BYTES)
            fi__fail(job, FI_ERROR_MODEL, "the engine has a damaged pixel binding");
        fi_pixel_binding binding = FI__ZERO;
        binding.name = fi__string_of(job, arena, section->name);
        binding.is_bgr = section->number > 0;
        memcpy((char *)&binding + FI__BINDING_NUMBERS_AT, section->data.bytes, section->data.size);
        FI__PUSH_IN(job, arena, saved, binding);
    }
    options->pixel_bindings = saved.items;
    options->pixel_binding_count = saved.count;
}

static void fi__take_state_bindings(fi__job *job, fi__arena *arena, const fi__sections *sections,
                                    fi_options *options) {
    FI__ARRAY(fi_state_binding) saved = FI__ZERO;
    if (options->state_binding_count) return;
    FI__EACH (fi__section, section, *sections) {
        if (section->kind != FI__STATE_BINDING_SECTION) continue;
        fi_state_binding binding = {fi__string_of(job, arena, section->name),
                                    fi__string_of(job, arena, section->data)};
        FI__PUSH_IN(job, arena, saved, binding);
    }
    options->state_bindings = saved.items;
    options->state_binding_count = saved.count;
}

static void fi__take_options(fi__job *job, fi__arena *arena, const fi__sections *sections,
                             fi_options *options) {
    FI__EACH (fi__section, section, *sections) {
        if (section->kind == FI__PORTABLE_SECTION && section->number) options->portable = true;
        if (section->kind == FI__FP16_SUMS_SECTION && section->number) options->fp16_sums = true;
        if (section->kind == FI__NO_TUNING_SECTION && section->number) options->no_tuning = true;
        if (section->kind == FI__KV_CACHE_SECTION && section->number)
            options->holds_kv_cache = true;
        if (section->kind != FI__PRECISION_SECTION || options->precision) continue;
        if (section->number > FI_PRECISION_BF16)
            fi__fail(job, FI_ERROR_UNSUPPORTED,
                     "the engine has precision %llu, which fastinfer " FI_VERSION " lacks",
                     (unsigned long long)section->number);
        options->precision = (fi_precision)section->number;
    }
    fi__take_rules(job, arena, sections, options);
    fi__take_bindings(job, arena, sections, options);
    fi__take_state_bindings(job, arena, sections, options);
    fi__take_names(job, arena, sections, FI__UNFUSED_NODE_SECTION, &options->unfused_nodes);
    fi__take_names(job, arena, sections, FI__FP32_NODE_SECTION, &options->fp32_nodes);
    fi__take_names(job, arena, sections, FI__EXTRA_OUTPUT_SECTION, &options->extra_outputs);
}

/* ---- Shapes ---- */

static bool fi__has_saved_shape(const fi__script *script, int slot) {
    return (slot >= 0 && slot < script->input_count) || fi__state_in(script, slot) >= 0;
}

void fi__note_shapes(fi_model *model, const fi_tensor *inputs) {
    fi__mutex_lock(&model->plans.lock);
    for (int i = 0; i < fi__input_slot_count(model->script); i++)
        if (fi__has_saved_shape(model->script, i)) model->latest_inputs[i] = inputs[i];
    fi__mutex_unlock(&model->plans.lock);
}

static void fi__put_shapes(fi__job *job, fi_model *model, fi__sections *sections) {
    fi__cleanup locked;
    fi__lock(job, &locked, &model->plans.lock);
    for (int i = 0; i < fi__input_slot_count(model->script); i++) {
        fi_tensor *input = FI__COPY(job, &job->scratch, fi_tensor, &model->latest_inputs[i], 1);
        if (!fi__is_given(input)) input->rank = fi_saved_shape(model, i, input->shape);
        if (input->rank < 0) continue;
        fi__blob sizes = {input->shape, (size_t)input->rank * sizeof *input->shape};
        fi__section section = {
            FI__SHAPE_SECTION, (uint64_t)model->script->input_ordinals[i], {NULL, 0}, sizes};
        FI__PUSH(job, *sections, section);
    }
    fi__undo(job);
}

static void fi__put_sightings(fi__job *job, fi_model *model, fi__sections *sections) {
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    for (size_t i = 0; i < model->sightings.capacity; i++) {
        const fi__entry *entry = &model->sightings.entries[i];
        if (!entry->item) continue;
        fi__blob sightings = {FI__COPY(job, &job->scratch, fi__sightings, entry->item, 1),
                              sizeof(fi__sightings)};
        fi__section section = {FI__SIGHTINGS_SECTION, entry->key, {NULL, 0}, sightings};
        FI__PUSH(job, *sections, section);
    }
    fi__undo(job);
}

int fi_saved_shape(const fi_model *model, int index, int64_t shape[FI_MAX_RANK]) {
    if (!fi__has_saved_shape(model->script, index)) return -1;
    index = model->script->input_ordinals[index];
    FI__EACH (fi__section, saved, model->saved_shapes) {
        size_t rank = saved->data.size / sizeof *shape;
        if (saved->number != (uint64_t)index || rank > FI_MAX_RANK) continue;
        memcpy(shape, saved->data.bytes, rank * sizeof *shape);
        return (int)rank;
    }
    return -1;
}

/* ---- The model and its weights ---- */

fi__blob fi__unpack_model(fi__job *job, fi_model *model, fi__blob file) {
    fi__section source = {FI__MODEL_SECTION, 0, {NULL, 0}, file};
    if (fi__has_sections(job, file)) {
        fi__sections sections = fi__read_sections(job, file);
        source.data.bytes = NULL;
        FI__EACH (fi__section, section, sections) {
            if (section->kind == FI__MODEL_SECTION) source = *section;
            if (section->kind == FI__WEIGHTS_SECTION)
                fi__add_weights_file(job, model, fi__string_of(job, &job->scratch, section->name),
                                     section->data);
            if (section->kind == FI__SHAPE_SECTION)
                FI__PUSH_IN(job, &model->memory, model->saved_shapes, *section);
            /* With them it makes the plans that it made before, whose kernels it has. */
            if (section->kind == FI__SIGHTINGS_SECTION &&
                section->data.size == sizeof(fi__sightings))
                memcpy(fi__sightings_of(job, model, section->number), section->data.bytes,
                       sizeof(fi__sightings));
        }
        if (!source.data.bytes)
            fi__fail(job, FI_ERROR_MODEL, "this is a tuning file, which holds no model");
        if (!model->options.ignore_saved_options)
            fi__take_options(job, &model->memory, &sections, &model->options);
        fi__records *records = &model->planner.jit.records;
        fi__hold_sections(job, records, &sections, FI__KERNEL_RECORD, FI__KERNEL_SECTION);
        fi__hold_sections(job, records, &sections, FI__TUNING_RECORD, FI__TUNING_SECTION);
    }
    FI__PUSH_IN(job, &model->memory, model->sources, source);
    return source.data;
}

const fi__blob *fi__weights_file(const fi_model *model, const char *location) {
    return (const fi__blob *)fi__table_get(&model->weights_files, fi__mix_string(0, location));
}

void fi__add_weights_file(fi__job *job, fi_model *model, const char *location, fi__blob data) {
    fi__arena *arena = &model->memory;
    fi__blob name = fi__bytes_of(fi__keep_string(job, arena, location));
    fi__section source = {FI__WEIGHTS_SECTION, 0, name, data};
    FI__PUSH_IN(job, arena, model->sources, source);
    fi__table_put(job, arena, &model->weights_files, fi__mix_string(0, location),
                  FI__COPY(job, arena, fi__blob, &data, 1));
}

/* ---- The three calls ---- */

static void fi__save_engine(fi__job *job, fi_model *model, const char *path) {
    fi__sections sections = FI__ZERO;
    job->snapshot = &model->snapshot;
    fi__put_options(job, &sections, &model->options);
    fi__put_shapes(job, model, &sections);
    fi__put_sightings(job, model, &sections);
    FI__EACH (fi__section, source, model->sources) FI__PUSH(job, sections, *source);
    fi__put_records(job, model, &sections, FI__KERNEL_RECORD, FI__KERNEL_SECTION);
    fi__put_records(job, model, &sections, FI__TUNING_RECORD, FI__TUNING_SECTION);
    fi__write_sections(job, path, &sections);
}

/* The sections last until `opened` is undone. An empty file, as mktemp makes, has no tuning. */
static fi__sections fi__open_tuning(fi__job *job, fi__cleanup *opened, const char *path) {
    fi__init_snapshot(job->snapshot = FI__NEW(job, fi__snapshot, 1), &job->scratch);
    fi__defer(job, opened, fi__free_snapshot, job->snapshot);
    fi__blob file;
    const char *fault = fi__add_to_snapshot(job, path, &file);
    if (fault) fi__fail(job, FI_ERROR_FILE, "%s", fault);
    fi__sections none = FI__ZERO;
    if (!file.size) return none;
    if (!fi__has_sections(job, file))
        fi__fail(job, FI_ERROR_FILE,
                 "this is not a tuning file of fastinfer's (TensorRT's timing caches are of no use "
                 "here): choose another name");
    return fi__read_sections(job, file);
}

static void fi__load_tuning(fi__job *job, fi_model *model, const char *path) {
    fi__cleanup opened, locked;
    fi__sections sections = fi__open_tuning(job, &opened, path);
    fi__lock(job, &locked, &model->lock);
    fi__hold_sections(job, &model->planner.jit.records, &sections, FI__TUNING_RECORD,
                      FI__TUNING_SECTION);
    while (job->cleanups) fi__undo(job);
}

/* Keeps whatever else the file holds, so that adding to an engine does no harm. */
static void fi__save_tuning(fi__job *job, fi_model *model, const char *path) {
    fi__sections sections = FI__ZERO, old = FI__ZERO;
    fi__table is_new = FI__ZERO;
    fi__put_records(job, model, &sections, FI__TUNING_RECORD, FI__TUNING_SECTION);
    FI__EACH (fi__section, section, sections)
        fi__table_put(job, &job->scratch, &is_new, section->number, model);

    fi__cleanup locked, opened;
    fi__lock_folder(job, &locked, fi__folder_of(job, path));
    if (fi__real_path(job, path)) old = fi__open_tuning(job, &opened, path);
    FI__EACH (fi__section, section, old)
        if (section->kind != FI__TUNING_SECTION || !fi__table_get(&is_new, section->number))
            FI__PUSH(job, sections, *section);
    fi__write_sections(job, path, &sections);
    while (job->cleanups) fi__undo(job);
}

typedef struct fi__file_call {
    void (*work)(fi__job *job, fi_model *model, const char *path);
    fi_model *model;
    const char *path;
} fi__file_call;

static void fi__run_file_call(fi__job *job, void *data) {
    const fi__file_call *call = (const fi__file_call *)data;
    if (!call->model) fi__fail(job, FI_ERROR_ARGUMENT, "the model is NULL");
    if (!call->path || !*call->path) fi__fail(job, FI_ERROR_ARGUMENT, "no path was given");
    job->subject = call->path;
    call->work(job, call->model, call->path);
}

static fi_status fi__with_file(void (*work)(fi__job *job, fi_model *model, const char *path),
                               fi_model *model, const char *path, fi_error *error) {
    fi__file_call call = {work, model, path};
    return fi__attempt(model ? &model->options : NULL, error, fi__run_file_call, &call);
}

fi_status fi_save_engine(fi_model *model, const char *path, fi_error *error) {
    return fi__with_file(fi__save_engine, model, path, error);
}

fi_status fi_save_tuning(fi_model *model, const char *path, fi_error *error) {
    return fi__with_file(fi__save_tuning, model, path, error);
}

fi_status fi_load_tuning(fi_model *model, const char *path, fi_error *error) {
    return fi__with_file(fi__load_tuning, model, path, error);
}
