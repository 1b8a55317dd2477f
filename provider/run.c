/* Runs a partition. Runs that overlap each take a *worker*, with a context of its own. */
#include "provider.h"

#define LEGACY_STREAM ((void *)1) /* CUDA's default one */

typedef struct worker {
    struct worker *next;
    partition *partition;
    fi_context *context;
    OrtKernelContext *kernel;
    OrtStatus *status;   /* of allocating the outputs */
    fi_tensor tensors[]; /* the inputs, and then the outputs */
} worker;

/* ONNX Runtime allocates each, or hands over what the caller has bound. */
static bool allocate_outputs(void *user, fi_tensor *outputs, int count) {
    worker *w = (worker *)user;
    for (int i = 0; i < count && !w->status; i++) {
        fi_tensor *output = &outputs[i];
        OrtValue *value = NULL;
        if (w->partition->outputs[i] < 0) continue;
        w->status = ort.KernelContext_GetOutput(w->kernel, (size_t)w->partition->outputs[i],
                                                output->shape, (size_t)output->rank, &value);
        if (!w->status) w->status = view_tensor(value, output);
    }
    return !w->status;
}

static worker *take_worker(job *j, partition *part) {
    lock(&part->lock);
    worker *w = part->idle;
    fi_context_options options = {NULL, part->next_seed};
    if (w) part->idle = w->next;
    else part->next_seed++; /* or all would draw the same numbers */
    unlock(&part->lock);
    if (w) return w;
    size_t count = (size_t)fi_input_count(part->model) + (size_t)fi_output_count(part->model);
    fi_error error;
    w = (worker *)lasting(j, 1, sizeof *w + count * sizeof(fi_tensor));
    w->partition = part;
    if (!(w->context = fi_context_create(part->model, &options, &error))) {
        free(w);
        fail(j, ORT_FAIL, "%s", error.message);
    }
    fi_set_output_allocator(w->context, allocate_outputs, w);
    return w;
}

static void return_worker(void *data) {
    worker *w = (worker *)data;
    partition *part = w->partition;
    fi_set_stream(w->context, NULL, NULL); /* the run's may not outlive the context */
    lock(&part->lock);
    w->next = part->idle;
    part->idle = w;
    unlock(&part->lock);
}

/* It is the job's until that ends. */
static worker *borrow_worker(job *j, partition *part) {
    worker *w = take_worker(j, part);
    defer(j, return_worker, w);
    return w;
}

void free_workers(partition *part) {
    for (worker *w; (w = part->idle); free(w)) {
        part->idle = w->next;
        fi_context_free(w->context);
    }
}

typedef struct request {
    partition *partition;
    OrtKernelContext *kernel;
} request;

static void run_request(job *j, void *data) {
    const request *r = (const request *)data;
    const fi_model *model = r->partition->model;
    int input_count = fi_input_count(model);
    worker *w = borrow_worker(j, r->partition);
    for (int i = 0; i < input_count; i++) {
        const OrtValue *value = NULL;
        ORT(KernelContext_GetInput, r->kernel, (size_t)r->partition->inputs[i], &value);
        check(j, view_tensor(value, &w->tensors[i]));
    }
    void *stream = NULL;
    fi_error error;
    ORT(KernelContext_GetGPUComputeStream, r->kernel, &stream);
    w->kernel = r->kernel;
    w->status = NULL;
    if (fi_set_stream(w->context, stream ? stream : LEGACY_STREAM, &error) == FI_OK)
        fi_run(w->context, w->tensors, input_count, w->tensors + input_count,
               fi_output_count(model), &error);
    check(j, w->status ? w->status : status_of(&error));
}

OrtStatus *run_partition(OrtNodeComputeInfo *self, void *state, OrtKernelContext *kernel) {
    request r = {(partition *)self, kernel};
    (void)state;
    return attempt(run_request, &r);
}

void prepare_partition(job *j, partition *part, const fi_tensor *smallest,
                       const fi_tensor *largest) {
    fi_context *context = borrow_worker(j, part)->context;
    int count = fi_input_count(part->model);
    fi_error error;
    if (smallest) fi_prepare_range(context, smallest, largest, count, &error);
    else fi_prepare(context, largest, count, &error);
    check(j, status_of(&error));
}
