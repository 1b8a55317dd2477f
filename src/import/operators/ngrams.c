/* TfIdfVectorizer on integers. Each n-gram of the pool is compared with each window of a row. */
#include "import/operators/operator.h"

/* How often each of `grams`, [1, grams, 1, n], occurs in the rows of `x` with `gap` elements
   between its own: float32 [rows, grams, 1, 1]. */
static fi__value fi__ngram_matches(fi__graph *g, fi__value x, fi__value grams, int64_t gap) {
    int64_t n = fi__pin(fi__dim(grams, 3));
    fi__size windows = fi__size_plus(fi__dim(x, 1), (1 - n) * (gap + 1));
    fi__shape shape = {4, {fi__dim(x, 0), fi__fixed(1), windows, fi__fixed(n)}};
    fi__view_rule rule = {{fi__fixed(0)}, {1, 0, 1, gap + 1}, {0, 1, 1, 1}};
    fi__value is_same = fi__binary(g, FI__EQUAL, fi__view(g, x, &shape, &rule), grams);
    fi__value is_match = fi__reduce(g, FI__MIN, fi__cast(g, is_same, FI_F32), 1u << 3);
    return fi__sum_over(g, is_match, 1u << 2);
}

/* The same over every gap that the node allows. */
static fi__value fi__ngram_counts(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  fi__value grams) {
    int64_t n = fi__pin(fi__dim(grams, 3));
    fi__shape shape = {4, {fi__dim(x, 0), fi__dim(grams, 1), fi__fixed(1), fi__fixed(1)}};
    fi__value counts = fi__full(g, FI_F32, &shape, 0);
    if (n < fi__int_attribute(call, "min_gram_length", 1) ||
        n > fi__int_attribute(call, "max_gram_length", 1))
        return counts;
    int64_t widest_gap = n == 1 ? 0 : fi__int_attribute(call, "max_skip_count", 0);
    for (int64_t gap = 0; gap <= widest_gap && fi__guard_above(fi__dim(x, 1), (n - 1) * (gap + 1));
         gap++)
        counts = fi__add(g, counts, fi__ngram_matches(g, x, grams, gap));
    return counts;
}

/* [rows, n-grams], in the pool's order. */
static fi__value fi__pool_counts(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__integers pool = fi__ints_attribute(call, "pool_int64s"),
                 starts = fi__ints_attribute(call, "ngram_counts");
    FI__REQUIRE(call, starts.count > 0, "ngram_counts is empty");
    fi__values pieces = FI__ZERO;
    for (int n = 1; n <= starts.count; n++) {
        int64_t start = starts.items[n - 1], end = n < starts.count ? starts.items[n] : pool.count;
        FI__REQUIRE(call, start <= end && end <= pool.count && (end - start) % n == 0,
                    "ngram_counts does not mark whole %d-grams in a pool of %d", n, pool.count);
        const int64_t dims[] = {1, (end - start) / n, 1, n};
        fi__shape shape = fi__fixed_shape(g->job, 4, dims);
        fi__value grams = fi__literal(g, FI_I64, &shape, pool.items + start);
        FI__PUSH(g->job, pieces, fi__ngram_counts(g, call, x, grams));
    }
    return fi__drop_axes(g, fi__concat(g, pieces.items, pieces.count, 1), 3u << 2);
}

/* Adds each column of `counts` to the one that ngram_indexes names. */
static fi__value fi__place_counts(fi__graph *g, const fi__onnx_call *call, fi__value counts) {
    fi__integers places = fi__ints_attribute(call, "ngram_indexes");
    FI__REQUIRE(call, fi__guard_is(fi__dim(counts, 1), places.count),
                "ngram_indexes has %d items, not %lld", places.count,
                (long long)fi__actual_dim(counts, 1));
    int64_t width = 0;
    for (int i = 0; i < places.count; i++) width = FI__MAX(width, places.items[i] + 1);
    fi__size dims[] = {fi__fixed(width), fi__dim(counts, 0)};
    fi__shape shape = fi__make_shape(g->job, 2, dims);
    fi__shape column = {2, {fi__fixed(places.count), fi__fixed(1)}};
    fi__value sums =
        fi__scatter(g, FI__ADD, fi__full(g, FI_F32, &shape, 0),
                    fi__literal(g, FI_I64, &column, places.items), fi__swap_last_axes(g, counts));
    return fi__swap_last_axes(g, sums);
}

static fi__value fi__import_tf_idf(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rank = fi__rank(x);
    FI__REQUIRE(call, (x->type == FI_I32 || x->type == FI_I64) && (rank == 1 || rank == 2),
                "the input is %s%s, not a vector or a matrix of int32 or int64",
                fi_type_name(x->type), fi__dims_text(call, x));
    fi__size dims[] = {fi__span(&x->shape, 0, rank - 1), fi__dim(x, rank - 1)};
    x = fi__reshape_to(g, fi__cast(g, x, FI_I64), 2, dims);
    fi__value y = fi__pool_counts(g, call, x);
    if (fi__attribute_is(call, "mode", "IDF")) y = fi__with_scalar(g, FI__MIN, y, 1);
    fi__value weights = fi__floats_attribute(g, call, "weights", FI_F32);
    if (weights && !fi__attribute_is(call, "mode", "TF")) y = fi__mul(g, y, weights);
    return fi__drop_axes(g, fi__place_counts(g, call, y), rank == 1);
}

static const fi__operator fi__ngram_rows[] = {
    {"TfIdfVectorizer", fi__import_tf_idf, 0, 9, 1, 1, 1, 0,
     "!min_gram_length:size !max_gram_length:size !max_skip_count:int !mode=TF|IDF|TFIDF "
     "!ngram_counts:margins !ngram_indexes:margins !pool_int64s:ints weights:floats"},
};
FI__DEFINE_FAMILY(fi__ngram_operators, fi__ngram_rows)
