#include "cuda/limits.h"

#include <math.h>

fi__peaks fi__peaks_of(fi__job *job, const fi__device *device) {
    /* Dense FLOPs of one multiprocessor in one clock, by unit, on the best card of each kind. */
    static const struct {
        int capability, flops[FI__UNIT_COUNT];
    } rates[] = {{120, {256, 4, 512, 1024}},   {100, {256, 128, 4096, 8192}},
                 {90, {256, 256, 2048, 4096}}, {89, {256, 4, 512, 1024}},
                 {87, {256, 4, 1024, 2048}},   {86, {256, 4, 512, 1024}},
                 {80, {128, 128, 1024, 2048}}, {0, {128, 4, 128, 1024}}};
    /* No attribute tells the rate of the L2 cache, so it is taken as a sector in each clock. */
    const double sector_bytes = 32;
    int row = 0;
    while (rates[row].capability > device->target.capability) row++;
    double clocks = 1e3 * fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_CLOCK_RATE) *
                    device->target.multiprocessors;
    double transfers =
        2e3 * fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    fi__peaks peaks = FI__ZERO;
    for (int unit = 0; unit < FI__UNIT_COUNT; unit++)
        peaks.flops[unit] = clocks * rates[row].flops[unit];
    peaks.memory_rate =
        transfers / 8 *
        fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    peaks.cache_rate = fmax(clocks * sector_bytes, peaks.memory_rate);
    peaks.cache_bytes = fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    return peaks;
}

static double fi__ms_at(double amount, double rate) { return rate > 0 ? 1000 * amount / rate : 0; }

void fi__weigh_work(const fi__work *work, const fi__peaks *peaks, fi_launch_info *info) {
    info->flops = info->bytes = info->compute_limit_ms = 0;
    /* The units work side by side. */
    for (int unit = 0; unit < FI__UNIT_COUNT; unit++) {
        info->flops += work->flops[unit];
        info->compute_limit_ms =
            fmax(info->compute_limit_ms, fi__ms_at(work->flops[unit], peaks->flops[unit]));
    }
    double certain_bytes = 0;
    FI__EACH (fi__touched, operand, work->operands) {
        double bytes = operand->elements * (double)fi_type_size(operand->info.type);
        info->bytes += bytes;
        certain_bytes += operand->is_uncertain ? 0 : bytes;
    }
    /* Every byte passes through the cache, and as many as it holds need go no further. */
    info->memory_limit_ms = fmax(fi__ms_at(certain_bytes, peaks->cache_rate),
                                 fi__ms_at(certain_bytes - peaks->cache_bytes, peaks->memory_rate));
}
