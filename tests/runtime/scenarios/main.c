#define CUDA_LOADER_IMPLEMENTATION
#include "scenario.h"

#include <math.h>

const size SIZES[] = {{1, 5, 7, 3}, {2, 9, 4, 17}, {1, 1, 1, 1}, {3, 16, 16, 64}};

const char *model_path;
fi_model *model, *reference;
void *stream;

fi_options exact_options(int device) {
    fi_options options = {0};
    options.device = device;
    options.precision = FI_PRECISION_EXACT;
    options.no_tuning = true;
    return options;
}

fi_model *load(fi_options options) {
    fi_model *loaded;
    SUCCEEDS(!(loaded = fi_load_file(model_path, &options, &error)));
    return loaded;
}

fi_context *create(fi_model *owner, void *callers_stream) {
    fi_context_options options = {callers_stream, 0};
    fi_context *context;
    SUCCEEDS(!(context = fi_context_create(owner, &options, &error)));
    return context;
}

fi_tensor *fill(pair *p, size s, unsigned seed) {
    fi_tensor image = {FI_F32, 4, {s.n, 4, s.h, s.w}, p->floats[0], FI_MEMORY_HOST, 0, NULL};
    fi_tensor rows = {FI_F32, 2, {s.m, 8}, p->floats[1], FI_MEMORY_HOST, 0, NULL};
    p->tensors[0] = image;
    p->tensors[1] = rows;
    for (int i = 0; i < 2 * MOST_FLOATS; i++) {
        seed = seed * 1664525u + 1013904223u;
        p->floats[i % 2][i / 2] = (float)(seed >> 8) / (1 << 23) - 1;
    }
    return p->tensors;
}

fi__address address_of(const fi_tensor *tensor) { return (uintptr_t)tensor->data; }

fi_tensor *fetch(pair *to, const fi_tensor *from) {
    for (int i = 0; i < 2; i++) {
        size_t bytes = fi_tensor_bytes(&from[i]);
        CHECK(bytes <= sizeof to->floats[i]);
        if (from[i].memory == FI_MEMORY_HOST) {
            memcpy(to->floats[i], from[i].data, bytes);
        } else {
            CUDA(cuMemcpyDtoHAsync_v2(to->floats[i], address_of(&from[i]), bytes, stream));
            CUDA(cuStreamSynchronize(stream));
        }
        to->tensors[i] = from[i];
        to->tensors[i].data = to->floats[i];
        to->tensors[i].memory = FI_MEMORY_HOST;
    }
    return to->tensors;
}

void check_outputs(const fi_tensor *host_inputs, const fi_tensor *outputs) {
    pair actual;
    fi_tensor expected[2] = {{0}};
    fi_context *context = create(reference, NULL);
    SUCCEEDS(fi_run(context, host_inputs, 2, expected, 2, &error));
    fetch(&actual, outputs);
    for (int i = 0; i < 2; i++) {
        const float *wanted = (const float *)expected[i].data;
        CHECK(outputs[i].type == FI_F32 && outputs[i].rank == expected[i].rank);
        CHECK(!memcmp(outputs[i].shape, expected[i].shape, expected[i].rank * sizeof(int64_t)));
        for (size_t at = 0; at < fi_tensor_bytes(&expected[i]) / sizeof(float); at++)
            CHECK(fabsf(actual.floats[i][at] - wanted[at]) <= 1e-5f * (1 + fabsf(wanted[at])));
    }
    fi_context_free(context);
}

void run_and_check(fi_context *context, size s, unsigned seed) {
    pair inputs;
    fi_tensor outputs[2] = {{0}};
    SUCCEEDS(fi_run(context, fill(&inputs, s, seed), 2, outputs, 2, &error));
    check_outputs(inputs.tensors, outputs);
}

device_pair allocate_like(const fi_tensor *host, int skew) {
    device_pair p;
    for (int i = 0; i < 2; i++) {
        size_t words = fi_tensor_bytes(&host[i]) / 4 + skew + 2 * GUARD_WORDS;
        CUDA(cuMemAlloc_v2(&p.allocations[i], 4 * words));
        CUDA(cuMemsetD32Async(p.allocations[i], GUARD, words, stream));
        p.tensors[i] = host[i];
        p.tensors[i].data = (void *)(uintptr_t)(p.allocations[i] + 4 * (GUARD_WORDS + skew));
        p.tensors[i].memory = FI_MEMORY_DEVICE;
    }
    CUDA(cuStreamSynchronize(stream));
    return p;
}

void start_upload(const device_pair *to, const fi_tensor *from, void *on) {
    for (int i = 0; i < 2; i++)
        CUDA(cuMemcpyHtoDAsync_v2(address_of(&to->tensors[i]), from[i].data,
                                  fi_tensor_bytes(&from[i]), on));
}

void check_guards_and_free(const device_pair *p) {
    for (int i = 0; i < 2; i++) {
        unsigned guards[2 * GUARD_WORDS];
        size_t bytes = sizeof guards / 2;
        fi__address start = address_of(&p->tensors[i]);
        fi__address end = start + fi_tensor_bytes(&p->tensors[i]);
        CUDA(cuMemcpyDtoHAsync_v2(guards, start - bytes, bytes, stream));
        CUDA(cuMemcpyDtoHAsync_v2(guards + GUARD_WORDS, end, bytes, stream));
        CUDA(cuStreamSynchronize(stream));
        for (int at = 0; at < COUNT(guards); at++) CHECK(guards[at] == GUARD);
        CUDA(cuMemFree_v2(p->allocations[i]));
    }
}

static const scenario *scenario_named(const char *name) {
    const scenario *lists[] = {TENSOR_SCENARIOS, STREAM_SCENARIOS,   MEMORY_SCENARIOS,
                               SHAPE_SCENARIOS,  CUSTOM_SCENARIOS,   OPTIONAL_SCENARIOS,
                               STATE_SCENARIOS,  EMBEDDING_SCENARIOS};
    for (int i = 0; i < COUNT(lists); i++)
        for (const scenario *each = lists[i]; each->name; each++)
            if (strcmp(each->name, name) == 0) return each;
    return NULL;
}

int main(int count, char **words) {
    CHECK(count == 3);
    const scenario *chosen = scenario_named(words[1]);
    CHECK(chosen);
    model_path = words[2];
    start_cuda();
    CUDA(cuStreamCreate(&stream, FI__CU_STREAM_NON_BLOCKING));
    model = load(exact_options(0));
    reference = load(exact_options(FI_DEVICE_CPU));
    fi_context *context = create(model, NULL);
    chosen->run(context);
    fi_context_free(context);
    fi_model_free(reference);
    fi_model_free(model);
    CUDA(cuStreamDestroy_v2(stream));
    stop_cuda();
    return 0;
}
