/* What a program needs that runs fastinfer inside another runtime. */
#include "scenario.h"

/* Each run reads what the one before it wrote on another stream, and nothing waits in between. */
static void stream_for_each_run(fi_context *context) {
    pair inputs, middle;
    void *other;
    CUDA(cuStreamCreate(&other, FI__CU_STREAM_NON_BLOCKING));
    device_pair first = allocate_like(fill(&inputs, SIZES[1], 0), 0);
    device_pair second = allocate_like(inputs.tensors, 0), third = allocate_like(inputs.tensors, 0);
    for (unsigned turn = 0; turn < 4; turn++) {
        start_upload(&first, fill(&inputs, SIZES[1], turn), other);
        SUCCEEDS(fi_set_stream(context, other, &error));
        SUCCEEDS(fi_enqueue(context, first.tensors, 2, second.tensors, 2, &error));
        SUCCEEDS(fi_set_stream(context, turn % 2 ? stream : NULL, &error));
        SUCCEEDS(fi_run(context, second.tensors, 2, third.tensors, 2, &error));
        check_outputs(inputs.tensors, second.tensors);
        check_outputs(fetch(&middle, second.tensors), third.tensors);
    }
    /* Once it has been waited for, a stream may go before the context leaves it. */
    SUCCEEDS(fi_set_stream(context, other, &error));
    run_and_check(context, SIZES[0], 0);
    CUDA(cuStreamDestroy_v2(other));
    SUCCEEDS(fi_set_stream(context, NULL, &error));
    run_and_check(context, SIZES[0], 1);
    check_guards_and_free(&first);
    check_guards_and_free(&second);
    check_guards_and_free(&third);
}

typedef struct supply {
    const fi_tensor *given; /* NULL to fail */
    int calls;
} supply;

static bool take_supply(void *user, fi_tensor *outputs, int count) {
    supply *s = (supply *)user;
    s->calls++;
    for (int i = 0; s->given && i < count; i++) {
        CHECK(!outputs[i].data && fi_tensor_bytes(&outputs[i]) == fi_tensor_bytes(&s->given[i]));
        outputs[i].data = s->given[i].data;
        outputs[i].memory = s->given[i].memory;
    }
    return s->given != NULL;
}

static void run_into(fi_context *context, const fi_tensor *inputs, fi_tensor *outputs,
                     const fi_tensor *given) {
    supply s = {given, 0};
    fi_set_output_allocator(context, take_supply, &s);
    SUCCEEDS(fi_run(context, inputs, 2, outputs, 2, &error));
    fi_set_output_allocator(context, NULL, NULL);
    CHECK(s.calls == 1);
    for (int i = 0; i < 2; i++)
        CHECK(outputs[i].data == (given[i].data ? given[i].data : outputs[i].loan));
}

static void allocated_outputs(fi_context *context) {
    fi_tensor outputs[2] = {{0}}, foreseen[2] = {{0}};
    for (int at = 0; at < COUNT(SIZES); at++) {
        pair inputs, host;
        device_pair out = allocate_like(fill(&inputs, SIZES[at], 0), at % 2);
        SUCCEEDS(fi_output_shapes(context, inputs.tensors, 2, foreseen, 2, &error));
        CHECK(fi_tensor_bytes(&foreseen[1]) == fi_tensor_bytes(&out.tensors[1]));
        run_into(context, inputs.tensors, outputs, out.tensors);
        check_outputs(inputs.tensors, outputs);
        check_guards_and_free(&out);
        fill(&host, SIZES[at], 1)[at % 2].data = NULL;
        run_into(context, inputs.tensors, outputs, host.tensors);
        check_outputs(inputs.tensors, outputs);
    }
    pair inputs;
    supply none = {NULL, 0};
    fi_error refusal;
    fi_set_output_allocator(context, take_supply, &none);
    CHECK(fi_run(context, fill(&inputs, SIZES[0], 0), 2, outputs, 2, &refusal) ==
          FI_ERROR_ARGUMENT);
    SUCCEEDS(fi_prepare(context, inputs.tensors, 2, &error));
    CHECK(none.calls == 1 && strstr(refusal.message, "allocator"));
    fi_set_output_allocator(context, NULL, NULL);
    run_and_check(context, SIZES[0], 0);
}

/* Each output takes the place of the other branch's input, which has as many elements. */
static void outputs_over_inputs(fi_context *context) {
    const size equal = {2, 8, 8, 64};
    pair inputs;
    fi_tensor outputs[2] = {{0}};
    device_pair in = allocate_like(fill(&inputs, equal, 0), 0), crossed = in;
    for (int i = 0; i < 2; i++) crossed.tensors[i].data = in.tensors[!i].data;
    for (unsigned turn = 0; turn < 3; turn++) {
        start_upload(&in, fill(&inputs, equal, turn), stream);
        SUCCEEDS(fi_set_stream(context, stream, &error));
        run_into(context, in.tensors, outputs, crossed.tensors);
        check_outputs(inputs.tensors, outputs);
    }
    check_guards_and_free(&in);
}

static void memory_without_cuda(fi_context *context) {
    fi_error refusal;
    fi_gpu *gpu;
    void *own_stream, *earlier = NULL;
    CHECK(!fi_gpu_open(fi_gpu_count(NULL), &refusal) && refusal.status == FI_ERROR_NO_GPU);
    SUCCEEDS(!(gpu = fi_gpu_open(0, &error)));
    SUCCEEDS(!(own_stream = fi_gpu_create_stream(gpu, &error)));
    SUCCEEDS(fi_set_stream(context, own_stream, &error));
    for (unsigned turn = 0; turn < 3; turn++) {
        pair inputs, results;
        fi_tensor all[4];
        fill(&inputs, SIZES[1], turn);
        for (int i = 0; i < COUNT(all); i++) {
            all[i] = inputs.tensors[i % 2];
            all[i].memory = FI_MEMORY_DEVICE;
            SUCCEEDS(!(all[i].data = fi_gpu_allocate(gpu, fi_tensor_bytes(&all[i]), &error)));
        }
        CHECK(turn < 2 || all[0].data == earlier);
        earlier = all[0].data;
        SUCCEEDS(fi_gpu_copy(gpu, all, inputs.tensors, 2, NULL, &error));
        SUCCEEDS(fi_enqueue(context, all, 2, all + 2, 2, &error));
        SUCCEEDS(fi_gpu_copy(gpu, fill(&results, SIZES[1], 9), all + 2, 2, own_stream, &error));
        check_outputs(inputs.tensors, results.tensors);
        for (unsigned i = 0; i < COUNT(all); i++) fi_gpu_free(gpu, all[(i + turn) % 4].data);
    }
    CHECK(!fi_gpu_allocate(gpu, (size_t)1 << 50, &refusal) && refusal.status == FI_ERROR_MEMORY);
    SUCCEEDS(fi_set_stream(context, NULL, &error));
    fi_gpu_free_stream(gpu, own_stream);
    fi_gpu_close(gpu);
}

const scenario EMBEDDING_SCENARIOS[] = {
    SCENARIO(stream_for_each_run),
    SCENARIO(allocated_outputs),
    SCENARIO(outputs_over_inputs),
    SCENARIO(memory_without_cuda),
    {NULL, NULL},
};
