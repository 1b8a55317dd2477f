#include "launch/launch.h"

#include "cuda/nvtx.h"

enum { FI__TENSOR_MAP_BYTES = 128, FI__TENSOR_MAP_ALIGNMENT = 64 };
enum { FI__FIRST_DRIVER_WITH_PROGRAMMATIC_EDGES = 1203 };

/* Repeated layers have equal products, and cuBLASLt takes long to suggest an algorithm. */
static bool fi__prepare_once(fi__job *job, fi__blas *blas, fi__table *prepared, fi__gemm *gemm) {
    fi__key key = fi__mix_bytes(0, gemm, offsetof(fi__gemm, tactic));
    const fi__gemm *twin = (const fi__gemm *)fi__table_get(prepared, key);
    if (twin) {
        gemm->blas = blas;
        memcpy(gemm->algorithm, twin->algorithm, sizeof gemm->algorithm);
        return true;
    }
    if (!fi__prepare_gemm(job, blas, gemm)) return false;
    fi__table_put(job, &job->scratch, prepared, key, gemm);
    return true;
}

bool fi__prepare_launches(fi__job *job, const fi__device *device, fi__jit *jit, fi__blas *blas,
                          const fi__launches *launches) {
    fi__kernel_list kernels = FI__ZERO;
    fi__table prepared = FI__ZERO;
    bool is_accepted = true;
    FI__EACH (fi__launch, launch, *launches) {
        if (launch->gemm) is_accepted &= fi__prepare_once(job, blas, &prepared, launch->gemm);
        else if (launch->kernel) FI__PUSH(job, kernels, launch->kernel);
    }
    if (is_accepted) fi__load_kernels(job, jit, device, &kernels);
    return is_accepted;
}

/* Replaces the address at `argument` with a descriptor of the tensor there. */
static void fi__encode_map(fi__job *job, const fi__device *device, const fi__tensor_map *map,
                           char *argument) {
    char room[FI__TENSOR_MAP_BYTES + FI__TENSOR_MAP_ALIGNMENT];
    char *encoded = room + (0 - (uintptr_t)room) % FI__TENSOR_MAP_ALIGNMENT;
    void *base;
    memcpy(&base, argument, sizeof base);
    /* As TFLOAT32, TMA rounds what the tensor cores would truncate. */
    int type = map->type == FI_F32 ? FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : FI__CU_TENSOR_MAP_DATA_TYPE_UINT16;
    size_t row_bytes = map->box[0] * fi_type_size(map->type);
    int swizzle = row_bytes == 128  ? FI__CU_TENSOR_MAP_SWIZZLE_128B
                  : row_bytes == 64 ? FI__CU_TENSOR_MAP_SWIZZLE_64B
                                    : FI__CU_TENSOR_MAP_SWIZZLE_32B;
    if (map->gathers_taps)
        FI__CUDA(job, device, cuTensorMapEncodeIm2col, encoded, type, 4, base, map->sizes,
                 map->strides, map->first_corner, map->last_corner, map->box[0], map->box[1],
                 map->steps, 0, swizzle, FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    else
        FI__CUDA(job, device, cuTensorMapEncodeTiled, encoded, type, 4, base, map->sizes,
                 map->strides, map->box, map->steps, 0, swizzle,
                 FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    memcpy(argument, encoded, FI__TENSOR_MAP_BYTES);
}

/* In a capture, ours or the caller's, programmatic dependent launch is an edge of the graph. */
static bool fi__allows_overlap(fi__job *job, const fi__stream *stream) {
    return (stream->device->card.features & FI__HAS_PDL) &&
           (stream->device->driver_version >= FI__FIRST_DRIVER_WITH_PROGRAMMATIC_EDGES ||
            !fi__is_capturing(job, stream));
}

static void fi__issue_kernel(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                             bool may_overlap) {
    const fi__device *device = stream->device;
    if (launch->map)
        fi__encode_map(job, device, launch->map, launch->arguments + launch->references.items->at);
    const fi__CUlaunchAttribute
        overlap = {FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}},
        cluster = {FI__CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, {launch->cluster, 1, 1}};
    fi__CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (may_overlap && !launch->forbids_overlap && fi__allows_overlap(job, stream))
        attributes[count++] = overlap;
    if (launch->cluster > 1) attributes[count++] = cluster;
    fi__CUlaunchConfig config = {{launch->blocks, 1, 1},
                                 {launch->threads[0], launch->threads[1], 1},
                                 launch->shared_bytes,
                                 stream->handle,
                                 attributes,
                                 count};
    void *parameters[] = {launch->arguments};
    FI__CUDA(job, device, cuLaunchKernelEx, &config, launch->kernel->function, parameters, NULL);
}

static void fi__issue_custom(fi__job *job, const fi__stream *stream, const fi__launch *launch) {
    fi_custom_call call = launch->custom->call;
    call.stream = stream->handle;
    for (int i = 0; i < call.input_count + call.output_count; i++) {
        fi_tensor *tensor = i < call.input_count ? (fi_tensor *)&call.inputs[i]
                                                 : &call.outputs[i - call.input_count];
        memcpy(&tensor->data, launch->arguments + (size_t)i * sizeof(fi__address),
               sizeof tensor->data);
        tensor->memory = FI_MEMORY_DEVICE;
    }
    memcpy(&call.workspace, launch->arguments + launch->argument_bytes - sizeof(fi__address),
           sizeof call.workspace);
    const char *fault = launch->custom->definition->launch(&call);
    if (fault)
        fi__fail(job, FI_ERROR_INPUT, "node \"%.300s\" (%.80s): %s", call.node->name,
                 call.node->op_type, fault);
}

void fi__try_issuing(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                     const fi__address *bases, bool may_overlap, bool *is_refused) {
    if (*is_refused && !launch->gemm) return;
    FI__EACH (fi__reference, reference, launch->references) {
        fi__address address = reference->base == FI__FAULT_BASE
                                  ? (uintptr_t)stream->fault
                                  : bases[reference->base] + reference->offset;
        memcpy(launch->arguments + reference->at, &address, sizeof address);
    }
    fi__cleanup ranged;
    if (launch->label) fi__begin_range(job, &ranged, launch->label);
    if (launch->gemm)
        *is_refused |= !fi__issue_gemm(
            job, launch->gemm, (const fi__address *)(void *)launch->arguments, stream->handle);
    else if (launch->custom) fi__issue_custom(job, stream, launch);
    else fi__issue_kernel(job, stream, launch, may_overlap);
    if (launch->label) fi__undo(job);
}

void fi__issue(fi__job *job, const fi__stream *stream, const fi__launch *launch,
               const fi__address *bases, bool may_overlap) {
    bool is_refused = false;
    fi__try_issuing(job, stream, launch, bases, may_overlap, &is_refused);
    if (is_refused) fi__fail(job, FI_ERROR_CUDA, "cuBLASLt refused %s", launch->tactic);
}
