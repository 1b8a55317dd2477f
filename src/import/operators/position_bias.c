/* ONNX Runtime's RelativePositionBias: T5's learned bias for each distance from query to key. */
#include "import/operators/operator.h"

#include <math.h>

/* The first half of the buckets hold one distance each, and the rest grow up to `farthest`. */
static fi__value fi__distance_buckets(fi__graph *g, fi__value distance, int64_t buckets,
                                      int64_t farthest) {
    int64_t exact = buckets / 2;
    fi__value bucket = fi__with_scalar(g, FI__MIN, distance, (double)exact);
    /* Whole thresholds, since a logarithm on the device could round either way at one. */
    for (int64_t i = 1; i < buckets - exact; i++) {
        double growth =
            pow((double)farthest / (double)exact, (double)i / (double)(buckets - exact));
        double first = ceil((double)exact * growth * (1 - 1e-9));
        bucket = fi__add(g, bucket, fi__cast(g, fi__is_above(g, distance, first - 1), FI_I64));
    }
    return bucket;
}

/* By key minus query. Later keys have the second half of the buckets, or else count as distance 0.
 */
static fi__value fi__offset_buckets(fi__graph *g, const fi__onnx_call *call, fi__value offset,
                                    int64_t buckets) {
    const int64_t most_buckets = 1024;
    bool is_bidirectional = fi__int_attribute(call, "is_bidirectional", 0) != 0;
    int64_t each_way = is_bidirectional ? buckets / 2 : buckets;
    int64_t farthest = fi__int_attribute(call, "max_distance", 1);
    FI__REQUIRE(call, each_way >= 2 && buckets <= most_buckets && farthest > each_way / 2,
                "cannot spread a \"max_distance\" of %lld over %lld buckets", (long long)farthest,
                (long long)buckets);
    fi__value distance =
        is_bidirectional ? fi__abs(g, offset) : fi__with_scalar(g, FI__MAX, fi__neg(g, offset), 0);
    fi__value bucket = fi__distance_buckets(g, distance, each_way, farthest);
    if (!is_bidirectional) return bucket;
    return fi__where(g, fi__is_above(g, offset, 0), fi__plus(g, bucket, (double)each_way), bucket);
}

static fi__value fi__import_relative_position_bias(fi__graph *g, const fi__onnx_call *call) {
    fi__value table = call->in[0];
    fi__require_floats(call, table, fi__rank(table) == 2, "a matrix of floats");
    fi__size one = fi__fixed(1), length = fi__known_size(call, 1);
    FI__REQUIRE(call,
                fi__guard_equal(length, fi__known_size(call, 2)) && !fi__guard_below(length, 0),
                "its two lengths must be equal, and not negative");
    fi__value offset = fi__sub(g, fi__iota_along(g, FI_I64, length, 3, 4),
                               fi__iota_along(g, FI_I64, length, 2, 4));
    /* The table's shape is [buckets, heads], but its elements lie by heads. */
    fi__size by_heads[] = {one, fi__dim(table, 1), one, fi__dim(table, 0)};
    fi__value buckets = fi__offset_buckets(g, call, offset, fi__pin(by_heads[3]));
    return fi__gather(g, fi__reshape_to(g, table, 4, by_heads), buckets, 3);
}

static const fi__operator fi__position_bias_rows[] = {
    {"RelativePositionBias", fi__import_relative_position_bias, 0, 1, 3, 3, 1,
     FI__KNOWN(1) | FI__KNOWN(2), "!max_distance:size is_bidirectional=0|1"},
};
FI__DEFINE_FAMILY(fi__position_bias_operators, fi__position_bias_rows)
