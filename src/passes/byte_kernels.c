/* Which products of 8-bit operands have a kernel that is worth taking. */
#include "passes/quantization.h"

#include "base/text.h"

static bool fi__is_direct_forced(const fi_options *options) {
    for (int i = 0; i < options->tactic_rule_count; i++)
        if (!options->tactic_rules[i].is_banned &&
            fi__equal_strings(options->tactic_rules[i].tactic, "direct"))
            return true;
    return false;
}

const char *fi__why_in_floats(const fi__schedule *s, fi__value product, fi_type left,
                              fi_type right) {
    bool is_conv = product->primitive == FI__CONV;
    bool is_depthwise =
        is_conv && product->as.conv.groups > 1 && fi__is_unit(product->inputs[1], 1);
    bool are_integers = fi__is_byte_integer(left) && fi__is_byte_integer(right);
    if (fi__is_direct_forced(s->graph->job->options) || (is_depthwise && are_integers)) return NULL;
    if (is_depthwise) return "no tensor cores take a depthwise convolution";
    if (!are_integers && !(s->card->features & FI__HAS_FP8))
        return "this GPU has no kernel for its 8-bit operands";
    if ((!is_conv && !fi__is_unit(product, 0)) || !fi__is_fixed(fi__count(product->inputs[1])))
        return "no 8-bit kernel takes a second operand that is batched, or whose size varies";
    return NULL;
}
