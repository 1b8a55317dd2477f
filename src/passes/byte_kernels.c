/* Which products of 8-bit operands have a kernel that is worth taking. */
#include "passes/quantization.h"

#include "base/text.h"

static bool fi__has_rule(const fi__schedule *s, const char *family, bool is_banned) {
    const fi_options *options = s->graph->job->options;
    for (int i = 0; i < options->tactic_rule_count; i++)
        if (options->tactic_rules[i].is_banned == is_banned && !options->tactic_rules[i].node &&
            fi__equal_strings(options->tactic_rules[i].tactic, family))
            return true;
    return false;
}

static bool fi__are_tiles_banned(const fi__schedule *s) {
    bool has_wgmma = s->card->features & FI__HAS_WGMMA && !s->graph->job->options->portable;
    return fi__has_rule(s, "mma", true) && (!has_wgmma || fi__has_rule(s, "wgmma", true));
}

const char *fi__why_in_floats(const fi__schedule *s, fi__value product, fi_type left,
                              fi_type right) {
    bool is_conv = product->primitive == FI__CONV;
    bool is_depthwise =
        is_conv && product->as.conv.groups > 1 && fi__is_unit(product->inputs[1], 1);
    bool are_integers = fi__is_byte_integer(left) && fi__is_byte_integer(right);
    if (fi__has_rule(s, "direct", false) || (is_depthwise && are_integers)) return NULL;
    if (is_depthwise) return "no tensor cores take a depthwise convolution";
    if (fi__are_tiles_banned(s)) return "the options ban the tactics that take 8-bit operands";
    if (!are_integers && !(s->card->features & FI__HAS_FP8))
        return "this GPU has no kernel for its 8-bit operands";
    if (!are_integers && fi__must_be_exact(s, product))
        return "tensor cores add 8-bit floats too roughly for the exact precision";
    if ((!is_conv && !fi__is_unit(product, 0)) || !fi__is_fixed(fi__count(product->inputs[1])))
        return "no 8-bit kernel takes a second operand that is batched, or whose size varies";
    return NULL;
}

bool fi__are_floats_faster(const fi__schedule *s, fi__value product, fi_type type, int launches,
                           int bytes) {
    const double floats_share_of_peak = 0.4, bytes_share_of_peak = 0.33;
    const fi__card *card = s->card;
    type = fi__operand_type(s->precision, type);
    if (fi__must_be_exact(s, product) || !fi__has_mma_for(card, type) ||
        fi__has_rule(s, "packed", true))
        return false;
    double flops = 2 * fi__multiply_adds(product, fi__guess);
    fi__unit unit = fi__is_half(type) ? FI__HALF_UNIT : FI__TF32_UNIT;
    double saved = flops / (floats_share_of_peak * fi__flop_rate(card, unit)) -
                   flops / (bytes_share_of_peak * fi__flop_rate(card, FI__BYTE_UNIT));
    double moved = bytes * (double)fi__guess(fi__count(product->inputs[0]));
    return saved <
           fi__streaming_microseconds(card, moved) + (launches - 1) * fi__launch_microseconds(card);
}
