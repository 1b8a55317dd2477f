#include "launch/roofline.h"

#include <math.h>

void fi__weigh_work(const fi__work *work, const fi__card *card, fi_launch_info *info) {
    double certain_bytes = 0;
    info->flops = info->bytes = info->compute_limit_ms = info->memory_limit_ms = 0;
    for (int unit = 0; unit < FI__UNIT_COUNT; unit++) info->flops += work->flops[unit];
    FI__EACH (fi__touched, operand, work->operands) {
        double bytes = operand->elements * (double)fi_type_size(operand->info.type);
        info->bytes += bytes;
        certain_bytes += operand->is_uncertain ? 0 : bytes;
    }
    if (!card) return;
    /* The units work side by side. */
    for (int unit = 0; unit < FI__UNIT_COUNT; unit++)
        info->compute_limit_ms = fmax(
            info->compute_limit_ms, 1e-3 * work->flops[unit] / fi__flop_rate(card, (fi__unit)unit));
    /* No attribute tells the rate of the L2 cache, so it is taken as a sector in each cycle. */
    const double sector_bytes = 32;
    double cache_rate =
        fmax(sector_bytes * card->cycles * card->multiprocessors, card->memory_rate);
    /* Every byte passes through the cache, and as many as it holds need go no further. */
    info->memory_limit_ms = 1e-3 * fmax(certain_bytes / cache_rate,
                                        (certain_bytes - card->cache_bytes) / card->memory_rate);
}
