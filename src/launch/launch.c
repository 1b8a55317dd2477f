#include "launch/launch.h"

#include "cuda/nvtx.h"

enum { FI__TENSOR_MAP_BYTES = 128, FI__TENSOR_MAP_ALIGNMENT = 64 };
enum { FI__FIRST_DRIVER_WITH_PROGRAMMATIC_EDGES = 1203 };
enum { FI__MOST_KERNEL_ARGUMENT_BYTES = 4096, FI__USUAL_CUSTOM_TENSORS = 16 };

/* ---- Sizes ---- */

static void fi__add_places(fi__job *job, fi__size_places *places, fi__size *sizes, int count) {
    for (int i = 0; i < count; i++) FI__PUSH(job, *places, &sizes[i]);
}

static void fi__add_gemm_places(fi__job *job, fi__size_places *places, fi__gemm *gemm) {
    fi__size *const extents[] = {&gemm->batch, &gemm->rows, &gemm->columns, &gemm->depth};
    for (int i = 0; i < FI__COUNT(extents); i++) FI__PUSH(job, *places, extents[i]);
    for (int i = 0; i < FI__COUNT(gemm->layouts); i++) {
        FI__PUSH(job, *places, &gemm->layouts[i].leading);
        FI__PUSH(job, *places, &gemm->layouts[i].batch_stride);
    }
}

fi__size_places fi__sizes_in_launch(fi__job *job, fi__launch *launch) {
    fi__size_places places = FI__ZERO;
    FI__PUSH(job, places, &launch->blocks);
    FI__PUSH(job, places, &launch->shared_bytes);
    fi__add_places(job, &places, launch->threads, FI__COUNT(launch->threads));
    FI__EACH (fi__reference, reference, launch->references)
        FI__PUSH(job, places, &reference->offset);
    FI__EACH (fi__size_argument, argument, launch->size_arguments)
        FI__PUSH(job, places, &argument->size);
    if (launch->gemm) fi__add_gemm_places(job, &places, launch->gemm);
    FI__EACH (fi__tensor_map, map, launch->maps) {
        fi__add_places(job, &places, map->sizes, map->rank);
        fi__add_places(job, &places, map->strides, map->rank - 1);
        fi__add_places(job, &places, map->first_corner, FI__COUNT(map->first_corner));
        fi__add_places(job, &places, map->last_corner, FI__COUNT(map->last_corner));
    }
    return places;
}

void fi__keep_launch_sizes(fi__job *job, fi__recording *recording, fi__launch *launch) {
    fi__size_places places = fi__sizes_in_launch(job, launch);
    FI__EACH (fi__size *, place, places) **place = fi__keep_size(job, recording, **place);
}

/* ---- Preparing ---- */

static fi__key fi__gemm_key(fi__job *job, fi__gemm *gemm) {
    const int form[] = {gemm->operand_type, gemm->right_type, gemm->result_type, gemm->allows_tf32,
                        gemm->has_addend,   gemm->has_bias,   gemm->has_relu,    gemm->choice};
    fi__key key = fi__mix_bytes(0, form, sizeof form);
    for (int i = 0; i < FI__COUNT(gemm->layouts); i++)
        key = fi__mix(key + gemm->layouts[i].alignment, (uint64_t)gemm->layouts[i].is_transposed);
    fi__size_places places = FI__ZERO;
    fi__add_gemm_places(job, &places, gemm);
    FI__EACH (fi__size *, place, places) key = fi__mix_size(key, **place);
    return key;
}

/* Repeated layers have equal products, and cuBLASLt takes long to suggest an algorithm. */
static bool fi__prepare_once(fi__job *job, fi__blas *blas, fi__table *prepared, fi__gemm *gemm) {
    fi__key key = fi__gemm_key(job, gemm);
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

bool fi__prepare_products(fi__job *job, fi__blas *blas, const fi__launches *launches) {
    fi__table prepared = FI__ZERO;
    bool is_accepted = true;
    FI__EACH (fi__launch, launch, *launches)
        if (launch->gemm) is_accepted &= fi__prepare_once(job, blas, &prepared, launch->gemm);
    return is_accepted;
}

void fi__list_absent_kernels(fi__job *job, const fi__launches *launches, fi__kernel_list *kernels) {
    FI__EACH (fi__launch, launch, *launches)
        if (launch->kernel && !launch->kernel->function) FI__PUSH(job, *kernels, launch->kernel);
}

/* ---- Issuing ---- */

/* Replaces the address at `argument` with a descriptor of the tensor there. */
static void fi__encode_map(fi__job *job, const fi__device *device, const fi__tensor_map *map,
                           const int64_t *values, char *argument) {
    char room[FI__TENSOR_MAP_BYTES + FI__TENSOR_MAP_ALIGNMENT];
    char *encoded = room + (0 - (uintptr_t)room) % FI__TENSOR_MAP_ALIGNMENT;
    uint64_t sizes[FI__COUNT(map->sizes)], strides[FI__COUNT(map->strides)];
    int first_corner[2], last_corner[2];
    uint32_t rank = (uint32_t)map->rank;
    for (int i = 0; i < FI__COUNT(sizes); i++)
        sizes[i] = (uint64_t)fi__value_in(values, map->sizes[i]);
    for (int i = 0; i < FI__COUNT(strides); i++)
        strides[i] = (uint64_t)fi__value_in(values, map->strides[i]);
    for (int i = 0; i < 2; i++) {
        first_corner[i] = (int)fi__value_in(values, map->first_corner[i]);
        last_corner[i] = (int)fi__value_in(values, map->last_corner[i]);
    }
    void *base;
    memcpy(&base, argument, sizeof base);
    /* As TFLOAT32, TMA rounds what the tensor cores would truncate. */
    int type = map->type == FI_F32      ? FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
               : fi__is_half(map->type) ? FI__CU_TENSOR_MAP_DATA_TYPE_UINT16
                                        : FI__CU_TENSOR_MAP_DATA_TYPE_UINT8;
    size_t row_bytes = map->box[0] * fi_type_size(map->type);
    int swizzle = row_bytes == 128  ? FI__CU_TENSOR_MAP_SWIZZLE_128B
                  : row_bytes == 64 ? FI__CU_TENSOR_MAP_SWIZZLE_64B
                                    : FI__CU_TENSOR_MAP_SWIZZLE_32B;
    if (map->gathers_taps)
        FI__CUDA(job, device, cuTensorMapEncodeIm2col, encoded, type, rank, base, sizes, strides,
                 first_corner, last_corner, map->box[0], map->box[1], map->steps, 0, swizzle,
                 FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    else
        FI__CUDA(job, device, cuTensorMapEncodeTiled, encoded, type, rank, base, sizes, strides,
                 map->box, map->steps, 0, swizzle, FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    memcpy(argument, encoded, FI__TENSOR_MAP_BYTES);
}

/* In a capture, ours or the caller's, programmatic dependent launch is an edge of the graph. */
static bool fi__allows_overlap(fi__job *job, const fi__stream *stream) {
    return (stream->device->card.features & FI__HAS_PDL) &&
           (stream->device->driver_version >= FI__FIRST_DRIVER_WITH_PROGRAMMATIC_EDGES ||
            !fi__is_capturing(job, stream));
}

static void fi__issue_kernel(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                             char *arguments, const int64_t *values, bool may_overlap) {
    const fi__device *device = stream->device;
    for (int i = 0; i < launch->maps.count; i++)
        fi__encode_map(job, device, &launch->maps.items[i], values,
                       arguments + launch->references.items[i].at);
    const fi__CUlaunchAttribute
        overlap = {FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}},
        cluster = {FI__CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, {launch->cluster, 1, 1}};
    fi__CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (may_overlap && !launch->forbids_overlap && fi__allows_overlap(job, stream))
        attributes[count++] = overlap;
    if (launch->cluster > 1) attributes[count++] = cluster;
    fi__CUlaunchConfig config = {{(unsigned)fi__value_in(values, launch->blocks), 1, 1},
                                 {(unsigned)fi__value_in(values, launch->threads[0]),
                                  (unsigned)fi__value_in(values, launch->threads[1]), 1},
                                 (unsigned)fi__value_in(values, launch->shared_bytes),
                                 stream->handle,
                                 attributes,
                                 count};
    void *parameters[] = {arguments};
    FI__CUDA(job, device, cuLaunchKernelEx, &config, launch->kernel->function, parameters, NULL);
}

static void fi__issue_custom(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                             const char *arguments) {
    fi_custom_call call = launch->custom->call;
    int count = call.input_count + call.output_count;
    fi_tensor few[FI__USUAL_CUSTOM_TENSORS];
    fi_tensor *tensors = count <= FI__COUNT(few) ? few : FI__NEW(job, fi_tensor, count);
    for (int i = 0; i < count; i++) {
        tensors[i] = i < call.input_count ? call.inputs[i] : call.outputs[i - call.input_count];
        memcpy(&tensors[i].data, arguments + (size_t)i * sizeof(fi__address), sizeof tensors->data);
        tensors[i].memory = FI_MEMORY_DEVICE;
    }
    call.stream = stream->handle;
    call.inputs = tensors;
    call.outputs = tensors + call.input_count;
    memcpy(&call.workspace, arguments + launch->argument_bytes - sizeof(fi__address),
           sizeof call.workspace);
    const char *fault = launch->custom->definition->launch(&call);
    if (fault)
        fi__fail(job, FI_ERROR_INPUT, "node \"%.300s\" (%.80s): %s", call.node->name,
                 call.node->op_type, fault);
}

static void fi__fill_arguments(const fi__stream *stream, const fi__launch *launch,
                               const fi__address *bases, const int64_t *values, char *arguments) {
    memcpy(arguments, launch->arguments, launch->argument_bytes);
    FI__EACH (fi__size_argument, argument, launch->size_arguments) {
        int64_t value = fi__value_in(values, argument->size);
        /* A copy of a known length is no call. */
        if (argument->bytes == 4) memcpy(arguments + argument->at, &value, 4);
        else if (argument->bytes == 8) memcpy(arguments + argument->at, &value, 8);
        else memcpy(arguments + argument->at, &value, (size_t)argument->bytes);
    }
    FI__EACH (fi__reference, reference, launch->references) {
        fi__address address =
            reference->base == FI__FAULT_BASE
                ? (uintptr_t)stream->fault
                : bases[reference->base] + (fi__address)fi__value_in(values, reference->offset);
        memcpy(arguments + reference->at, &address, sizeof address);
    }
}

void fi__try_issuing(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                     const fi__address *bases, const int64_t *values, bool may_overlap,
                     bool *is_refused) {
    if (*is_refused && !launch->gemm) return;
    fi__address room[FI__MOST_KERNEL_ARGUMENT_BYTES / sizeof(fi__address)];
    char *arguments = launch->argument_bytes <= sizeof room
                          ? (char *)room
                          : FI__NEW(job, char, launch->argument_bytes);
    fi__fill_arguments(stream, launch, bases, values, arguments);
    fi__cleanup ranged;
    if (launch->label) fi__begin_range(job, &ranged, launch->label);
    if (launch->gemm)
        *is_refused |= !fi__issue_gemm(job, launch->gemm, values, room, stream->handle);
    else if (launch->custom) fi__issue_custom(job, stream, launch, arguments);
    else fi__issue_kernel(job, stream, launch, arguments, values, may_overlap);
    if (launch->label) fi__undo(job);
}

void fi__issue(fi__job *job, const fi__stream *stream, const fi__launch *launch,
               const fi__address *bases, const int64_t *values, bool may_overlap) {
    bool is_refused = false;
    fi__try_issuing(job, stream, launch, bases, values, may_overlap, &is_refused);
    if (is_refused) fi__fail(job, FI_ERROR_CUDA, "cuBLASLt refused %s", launch->tactic);
}
