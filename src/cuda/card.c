#include "cuda/card.h"

#include "base/text.h"

#include <stdlib.h>

fi__card fi__typical_card(int capability) {
    enum {
        AMPERE = FI__HAS_MMA,
        LATER = FI__HAS_MMA | FI__HAS_PDL,
        HOPPER = LATER | FI__HAS_WGMMA
    };
    /* clang-format off */
    static const fi__card cards[] = {
        {120, LATER,  170,  99 << 10, 2410, 1792e3,  96 << 20, {256,   4,  512, 1024}, 1024}, /* RTX 5090 */
        {100, LATER,  148, 227 << 10, 1965, 7672e3, 126 << 20, {256, 128, 4096, 8192}, 2600}, /* B200 */
        { 90, HOPPER, 132, 227 << 10, 1980, 3352e3,  50 << 20, {256, 256, 2048, 4096}, 2600}, /* H100 */
        { 89, AMPERE, 128,  99 << 10, 2520, 1008e3,  72 << 20, {256,   4,  512, 1024}, 1024}, /* RTX 4090 */
        { 87, AMPERE,  16, 163 << 10, 1300,  205e3,   4 << 20, {256,   4, 1024, 2048}, 2048}, /* AGX Orin */
        { 86, AMPERE,  82,  99 << 10, 1695,  936e3,   6 << 20, {256,   4,  512, 1024}, 1024}, /* RTX 3090 */
        { 80, AMPERE, 108, 163 << 10, 1410, 1555e3,  40 << 20, {128, 128, 1024, 2048}, 2048}, /* A100 */
        { 75, 0,       40,  64 << 10, 1590,  320e3,   4 << 20, {128,   4,  128, 1024}, 1024}}; /* T4 */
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
