#include "cuda/card.h"

#include "base/text.h"

#include <stdlib.h>

fi__card fi__typical_card(int capability) {
    enum {
        AMPERE = FI__HAS_MMA,
        ADA = AMPERE | FI__HAS_FP8,
        LATER = ADA | FI__HAS_PDL | FI__HAS_TMA,
        HOPPER = LATER | FI__HAS_WGMMA
    };
    /* The tensor cores' rates are those of workstation cards; see fi__correct_card. */
    /* clang-format off */
    static const fi__card cards[] = {
        {120, LATER,  170,  99 << 10, 2410, 1792e3,  96 << 20, {256,   4,  512, 1024,  2048}, 1024, false}, /* RTX 5090 */
        {100, LATER,  148, 227 << 10, 1965, 7672e3, 126 << 20, {256, 128, 4096, 8192, 16384}, 2600, false}, /* B200 */
        { 90, HOPPER, 132, 227 << 10, 1980, 3352e3,  50 << 20, {256, 256, 2048, 4096,  8192}, 2600, false}, /* H100 */
        { 89, ADA,    128,  99 << 10, 2520, 1008e3,  72 << 20, {256,   4,  512, 1024,  2048}, 1024, false}, /* RTX 4090 */
        { 87, AMPERE,  16, 163 << 10, 1300,  205e3,   4 << 20, {256,   4, 1024, 2048,  4096}, 2048, false}, /* AGX Orin */
        { 86, AMPERE,  82,  99 << 10, 1695,  936e3,   6 << 20, {256,   4,  512, 1024,  2048}, 1024, false}, /* RTX 3090 */
        { 80, AMPERE, 108, 163 << 10, 1410, 1555e3,  40 << 20, {128, 128, 1024, 2048,  4096}, 2048, false}, /* A100 */
        { 75, 0,       40,  64 << 10, 1590,  320e3,   4 << 20, {128,   4,  128, 1024,  2048}, 1024, false}}; /* T4 */
    /* clang-format on */
    int row = 0;
    while (cards[row].capability > FI__MAX(capability, (int)FI__OLDEST_CAPABILITY)) row++;
    fi__card card = cards[row];
    if (capability != card.capability) card.features &= ~(unsigned)FI__ONE_ARCHITECTURE;
    card.capability = capability;
    return card;
}

fi__card fi__card_named(fi__job *job, const char *architecture) {
    char *end = NULL;
    long capability = fi__starts_with(architecture, "sm_") ? strtol(architecture + 3, &end, 10) : 0;
    if (capability < FI__OLDEST_CAPABILITY || capability > 999 ||
        (*end && !fi__equal_strings(end, "a")))
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "\"%s\" is not an architecture: give sm_75 or later, such as sm_90", architecture);
    return fi__typical_card((int)capability);
}

void fi__correct_card(fi__card *card, const char *name) {
    /* An Orin's driver gives some clock of the GPU for that of its memory. The modules with half
       the L2 have half the bus. */
    if (card->capability == 87) {
        const fi__card largest = fi__typical_card(card->capability);
        card->memory_rate = largest.memory_rate * card->cache_bytes / largest.cache_bytes;
    }
    /* GeForce cards add in float32 at half the rate. */
    if (!strstr(name, "GeForce")) return;
    if (card->features & FI__HAS_MMA) card->flops_per_cycle[FI__TF32_UNIT] /= 2;
    card->flops_per_cycle[FI__HALF_UNIT] /= 2;
    card->mma_flops_per_cycle /= 2;
    card->slows_wide_sums = true;
}

void fi__narrow_card(fi__job *job, fi__card *card, const fi__card *other) {
    if (other->features & ~card->features || other->shared_bytes > card->shared_bytes)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "this GPU is sm_%d, and cannot run as sm_%d, which has %s", card->capability,
                 other->capability,
                 other->features & ~card->features ? "instructions that it lacks"
                                                   : "more shared memory");
    card->capability = other->capability;
    card->features = other->features;
    card->shared_bytes = other->shared_bytes;
}
