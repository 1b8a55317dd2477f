/* The provider's options, which docs/onnxruntime.md lists, and what it needs of the session's. */
#include "provider.h"

#include <ctype.h>
#include <errno.h>

static NO_RETURN void refuse_value(job *j, const char *name, const char *wanted,
                                   const char *value) {
    fail(j, ORT_INVALID_ARGUMENT, "the option %s must be %s, not \"%.200s\"", name, wanted, value);
}

/* Returns what follows the number, or NULL if there is none. */
static const char *read_number(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !errno ? end : NULL;
}

static uint64_t number_in(job *j, const char *name, const char *value) {
    uint64_t number;
    const char *end = read_number(value, &number);
    if (!end || *end) refuse_value(j, name, "a whole number", value);
    return number;
}

/* Python writes "True" and "False". */
static bool switch_in(job *j, const char *name, const char *value) {
    static const char *const words[] = {"0", "1", "false", "true", "False", "True"};
    for (size_t i = 0; i < COUNT(words); i++)
        if (strcmp(value, words[i]) == 0) return i % 2;
    refuse_value(j, name, "0 or 1", value);
}

static fi_precision precision_in(job *j, const char *name, const char *value) {
    if (strcmp(value, "default") == 0) return FI_PRECISION_TF32;
    if (strcmp(value, "exact") == 0) return FI_PRECISION_EXACT;
    if (strcmp(value, "fp16") == 0) return FI_PRECISION_FP16;
    if (strcmp(value, "bf16") == 0) return FI_PRECISION_BF16;
    refuse_value(j, name, "default, exact, fp16 or bf16", value);
}

fi_names split_at_commas(job *j, const char *text) {
    fi_names names = {NULL, 0};
    if (!text || !*text) return names;
    const char **items = NEW(const char *, strlen(text) + 1);
    for (char *next = format(j, "%s", text); next;) {
        items[names.count++] = next;
        if ((next = strchr(next, ','))) *next++ = 0;
    }
    names.items = items;
    return names;
}

/* Of an entry such as "x:1x3", in which the name may hold colons too. Returns the name's length. */
static size_t read_shape(job *j, const char *entry, fi_tensor *tensor) {
    const char *colon = strrchr(entry, ':'), *at = colon;
    uint64_t size = 0;
    tensor->rank = 0;
    while (at && *at == (tensor->rank ? 'x' : ':') && tensor->rank < FI_MAX_RANK &&
           size <= INT64_MAX)
        if ((at = read_number(at + 1, &size))) tensor->shape[tensor->rank++] = (int64_t)size;
    if (!at || *at || size > INT64_MAX)
        refuse_value(j, "min_shapes or max_shapes", "such as x:1x3,y:8", entry);
    return (size_t)(colon - entry);
}

bool find_shape(job *j, const char *list, const char *name, fi_tensor *tensor) {
    fi_names entries = split_at_commas(j, list);
    for (int i = 0; i < entries.count; i++) {
        fi_tensor found = *tensor;
        size_t length = read_shape(j, entries.items[i], &found);
        if (!name || strlen(name) != length || memcmp(name, entries.items[i], length) != 0)
            continue;
        *tensor = found;
        return true;
    }
    return false;
}

static const char *shapes_in(job *j, const char *value) {
    fi_tensor unused = {0};
    find_shape(j, value, NULL, &unused);
    return value;
}

static void check_device(job *j, const char *name, const char *value, int chosen) {
    if (chosen != FI_DEVICE_CPU && number_in(j, name, value) != (uint64_t)chosen)
        fail(j, ORT_INVALID_ARGUMENT, "device_id is %s, but the session was given GPU %d", value,
             chosen);
}

static void read_option(job *j, settings *s, const char *name, const char *value) {
    fi_options *options = &s->options;
    if (strcmp(name, "precision") == 0) options->precision = precision_in(j, name, value);
    else if (strcmp(name, "fp16_sums") == 0) options->fp16_sums = switch_in(j, name, value);
    else if (strcmp(name, "tuning") == 0) options->no_tuning = !switch_in(j, name, value);
    else if (strcmp(name, "portable") == 0) options->portable = switch_in(j, name, value);
    else if (strcmp(name, "cache_dir") == 0) options->cache_dir = value;
    else if (strcmp(name, "memory_limit") == 0)
        options->memory_limit = (size_t)number_in(j, name, value);
    else if (strcmp(name, "seed") == 0) s->seed = number_in(j, name, value);
    else if (strcmp(name, "fp32_nodes") == 0) s->fp32_nodes = value;
    else if (strcmp(name, "min_shapes") == 0) s->min_shapes = shapes_in(j, value);
    else if (strcmp(name, "max_shapes") == 0) s->max_shapes = shapes_in(j, value);
    else if (strcmp(name, "user_compute_stream") == 0)
        s->stream = (void *)(uintptr_t)number_in(j, name, value);
    else if (strcmp(name, "device_id") == 0) check_device(j, name, value, options->device);
    else
        fail(
            j, ORT_INVALID_ARGUMENT,
            "there is no option \"%.200s\": there are precision, fp16_sums, tuning, portable, cache_dir, "
            "memory_limit, seed, fp32_nodes, min_shapes, max_shapes, user_compute_stream and "
            "device_id",
            name);
}

static const char *session_entry(const settings *s, const char *key) {
    const char *value = ort.GetKeyValue(s->entries, key);
    return value ? value : "";
}

void read_settings(job *j, settings *s, const OrtSessionOptions *session,
                   const char *provider_name) {
    const char *const *keys = NULL, *const *texts = NULL;
    size_t count = 0;
    char *prefix = format(j, "ep.%s.", provider_name);
    for (char *c = prefix; *c; c++)
        if (*c >= 'A' && *c <= 'Z') *c += 'a' - 'A';
    ORT(CloneSessionOptions, session, &s->session);
    ORT(GetSessionOptionsConfigEntries, session, &s->entries);
    ort.GetKeyValuePairs(s->entries, &keys, &texts, &count);
    for (size_t i = 0; i < count; i++)
        if (strncmp(keys[i], prefix, strlen(prefix)) == 0)
            read_option(j, s, keys[i] + strlen(prefix), texts[i]);
    if (s->min_shapes && !s->max_shapes)
        fail(j, ORT_INVALID_ARGUMENT, "min_shapes needs max_shapes");
    s->saves_engines = strcmp(session_entry(s, "ep.context_enable"), "1") == 0;
    s->embeds_engines = strcmp(session_entry(s, "ep.context_embed_mode"), "1") == 0;
    s->context_path = session_entry(s, "ep.context_file_path");
}

void free_settings(settings *s) {
    ort.ReleaseKeyValuePairs(s->entries);
    ort.ReleaseSessionOptions(s->session);
}

/* ---- Weights that the session replaces ---- */

static void release_memory_info(void *info) { ort.ReleaseMemoryInfo((OrtMemoryInfo *)info); }

static OrtValue *any_tensor(job *j) {
    OrtMemoryInfo *host = NULL;
    OrtValue *tensor = NULL;
    ORT(CreateMemoryInfo_V2, "Cpu", OrtMemoryInfoDeviceType_CPU, 0, 0, OrtDeviceMemoryType_DEFAULT,
        0, OrtDeviceAllocator, &host);
    defer(j, release_memory_info, host);
    ORT(CreateTensorWithDataAsOrtValue, host, NEW(char, 1), 1, NULL, 0, FI_U8, &tensor);
    defer(j, release_value, tensor);
    return tensor;
}

/* No call lists those weights or gives their values. But a name can be added only once, so we try
   it on a copy of the options. */
bool is_replaced(job *j, const settings *s, const char *name) {
    const OrtValue *tensor = any_tensor(j);
    OrtSessionOptions *copy = NULL;
    ORT(CloneSessionOptions, s->session, &copy);
    OrtStatus *refusal = ort.AddInitializer(copy, name, tensor);
    ort.ReleaseSessionOptions(copy);
    ort.ReleaseStatus(refusal);
    return refusal != NULL;
}
