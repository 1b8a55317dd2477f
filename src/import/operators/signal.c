/* Fourier transforms, window functions and the mel filter bank. Transforms are made of reductions,
   since matrix work would round its operands. */
#include "import/operators/operator.h"

#include <math.h>

/* ---- Complex numbers ---- */

typedef struct fi__complex {
    fi__value real, imaginary; /* the second is NULL for 0 */
} fi__complex;

static fi__complex fi__complex_times(fi__graph *g, fi__complex a, fi__complex b) {
    fi__complex y = {fi__mul(g, a.real, b.real), fi__mul(g, a.real, b.imaginary)};
    if (!a.imaginary) return y;
    y.real = fi__sub(g, y.real, fi__mul(g, a.imaginary, b.imaginary));
    y.imaginary = fi__add(g, y.imaginary, fi__mul(g, a.imaginary, b.real));
    return y;
}

/* Of the bits of a number of turns. */
static int64_t fi__radians_in(const int64_t *turns) {
    return fi__bits_of(FI__TURN * fi__real_of(*turns));
}

/* By `turns` for each `period` of the `parts`. */
static fi__complex fi__rotation(fi__graph *g, fi__value parts, int turns, fi__size period) {
    fi__size turns_per_part = fi__ratio(fi__fixed(turns), period);
    fi__value angle = fi__times_real(g, parts, fi__size_call(fi__radians_in, &turns_per_part, 1));
    fi__complex y = {fi__unary(g, FI__COS, angle), fi__unary(g, FI__SIN, angle)};
    return y;
}

static fi__complex fi__complex_reshape(fi__graph *g, fi__complex x, int rank,
                                       const fi__size *dims) {
    x.real = fi__reshape_to(g, x.real, rank, dims);
    if (x.imaginary) x.imaginary = fi__reshape_to(g, x.imaginary, rank, dims);
    return x;
}

/* ---- FFT along axis 1 of [outer, length, inner]. `direction` is -1, or 1 to invert. ---- */

enum { FI__PREFERRED_RADIX = 16, FI__LARGEST_RADIX = 64 };

/* Cuts, or pads with zeros. */
static fi__complex fi__with_length(fi__graph *g, fi__complex x, fi__size length) {
    x.real = fi__pad_to(g, x.real, 1, length);
    if (x.imaginary) x.imaginary = fi__pad_to(g, x.imaginary, 1, length);
    return x;
}

/* 0 if `length` has no factor that is small enough. */
static int64_t fi__next_radix(int64_t length) {
    int64_t radix = 0;
    for (int64_t factor = 2; factor <= (radix ? FI__PREFERRED_RADIX : FI__LARGEST_RADIX); factor++)
        if (length % factor == 0) radix = factor;
    return radix;
}

/* Each factor is a launch, so a length that varies will not do. */
static bool fi__is_smooth(fi__size size) {
    if (!fi__is_fixed(size)) return false;
    int64_t length = fi__pin(size);
    for (int64_t radix; (radix = fi__next_radix(length));) length /= radix;
    return length == 1;
}

/* [radix, radix] */
static fi__complex fi__fourier_matrix(fi__graph *g, fi_type type, int64_t radix, int direction) {
    fi__shape shape = {2, {fi__fixed(radix), fi__fixed(radix)}};
    fi__value parts[2];
    for (int part = 0; part < 2; part++) {
        fi__number roots[FI__LARGEST_RADIX];
        void *entries = FI__NEW(g->job, double, radix *radix);
        for (int64_t i = 0; i < radix; i++) {
            double angle = direction * FI__TURN * (double)i / (double)radix;
            roots[i].real = part ? sin(angle) : cos(angle);
        }
        for (int64_t i = 0; i < radix * radix; i++)
            fi__write_number(type, entries, i, roots[i / radix * (i % radix) % radix]);
        parts[part] = fi__literal(g, type, &shape, entries);
    }
    fi__complex matrix = {parts[0], parts[1]};
    return matrix;
}

/* One launch of Stockham's FFT. It leaves transforms that are `radix` times shorter, and puts the
   digit of the frequency that it has found in front of the inner axis. */
static fi__complex fi__fourier_stage(fi__graph *g, fi__complex x, int64_t radix, int direction) {
    fi_type type = x.real->type;
    fi__size outer = fi__dim(x.real, 0), length = fi__dim(x.real, 1), inner = fi__dim(x.real, 2);
    fi__size digits = fi__fixed(radix), rest = fi__size_over(length, radix), one = fi__fixed(1);
    fi__size split[] = {outer, digits, rest, one, inner},
             square[] = {one, digits, one, digits, one};
    int rank = fi__is_unit(x.real, 2) ? 4 : 5; /* a thread's lanes lie along the last axis */
    fi__complex matrix = fi__fourier_matrix(g, type, radix, direction);
    fi__complex y = fi__complex_times(g, fi__complex_reshape(g, x, rank, split),
                                      fi__complex_reshape(g, matrix, rank, square));
    y.real = fi__sum_over(g, y.real, 1u << 1);
    y.imaginary = fi__sum_over(g, y.imaginary, 1u << 1);
    if (fi__guard_above(rest, 1)) {
        fi__value position = fi__iota_along(g, type, rest, 2, rank);
        fi__value parts = fi__mul(g, position, fi__iota_along(g, type, digits, 3, rank));
        y = fi__complex_times(g, y, fi__rotation(g, parts, direction, length));
    }
    fi__size merged[] = {outer, rest, fi__size_times(inner, radix)};
    return fi__complex_reshape(g, y, 3, merged);
}

static fi__complex fi__smooth_fourier(fi__graph *g, fi__complex x, int direction) {
    fi__shape shape = x.real->shape;
    for (int64_t radix; (radix = fi__next_radix(fi__pin(fi__dim(x.real, 1))));)
        x = fi__fourier_stage(g, x, radix, direction);
    return fi__complex_reshape(g, x, shape.rank, shape.dims);
}

/* Whole turns are dropped in integers, where the squares are exact. */
static fi__complex fi__chirp(fi__graph *g, fi__value position, fi__size length, fi_type type,
                             int direction) {
    fi__size period = fi__size_times(length, 2);
    fi__value parts = fi__with_size(g, FI__REM, fi__mul(g, position, position), period);
    return fi__rotation(g, fi__cast(g, parts, type), direction, period);
}

/* Bluestein's algorithm: a DFT of any length is a convolution with a chirp, which may be padded. */
static fi__complex fi__chirp_fourier(fi__graph *g, fi__complex x, int direction) {
    fi_type type = x.real->type;
    fi__size length = fi__dim(x.real, 1);
    int64_t padded = 1;
    while (padded < 2 * fi__most(length) - 1) padded *= 2;
    fi__complex chirp =
        fi__chirp(g, fi__iota_along(g, FI_I64, length, 1, 3), length, type, direction);
    fi__value ahead = fi__iota_along(g, FI_I64, fi__fixed(padded), 1, 3);
    fi__value distance =
        fi__binary(g, FI__MIN, ahead, fi__sub(g, fi__scalar(g, FI_I64, (double)padded), ahead));
    fi__complex filter =
        fi__smooth_fourier(g, fi__chirp(g, distance, length, type, -direction), -1);
    x = fi__smooth_fourier(g, fi__with_length(g, fi__complex_times(g, x, chirp), fi__fixed(padded)),
                           -1);
    x = fi__with_length(g, fi__smooth_fourier(g, fi__complex_times(g, x, filter), 1), length);
    chirp.real = fi__times(g, chirp.real, 1 / (double)padded);
    chirp.imaginary = fi__times(g, chirp.imaginary, 1 / (double)padded);
    return fi__complex_times(g, x, chirp);
}

/* The frequencies that a real signal of `length` has. */
static fi__complex fi__lower_half(fi__graph *g, fi__complex x, fi__size length) {
    return fi__with_length(g, x, fi__size_plus(fi__size_over(length, 2), 1));
}

/* The whole spectrum of a real signal of `length`, from its lower half. */
static fi__complex fi__mirrored_spectrum(fi__graph *g, fi__complex x, fi__size length) {
    fi__size mirrored = fi__size_over(fi__size_plus(length, -1), 2);
    x = fi__lower_half(g, x, length);
    fi__value real[] = {x.real, fi__slice(g, x.real, 1, mirrored, mirrored, -1)};
    fi__value imaginary[] = {x.imaginary,
                             fi__neg(g, fi__slice(g, x.imaginary, 1, mirrored, mirrored, -1))};
    fi__complex y = {fi__concat(g, real, 2, 1), fi__concat(g, imaginary, 2, 1)};
    return y;
}

/* ---- DFT and STFT ---- */

/* `x` has its parts on its last axis. */
static fi__complex fi__complex_signal(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                      int axis) {
    /* Up to this size, launches take all of the time, and float64 is free. */
    enum { MOST_IN_FLOAT64 = 1024 };
    int last = fi__rank(x) - 1;
    fi__require_floats(call, x, fi__is_unit(x, last) || fi__guard_is(fi__dim(x, last), 2),
                       "floats with a last axis of 1 or 2");
    x = fi__most(fi__count(x)) <= MOST_IN_FLOAT64 ? fi__cast(g, x, FI_F64) : fi__widened(g, x);
    fi__complex y = {fi__fixed_slice(g, x, last, 0, 1), NULL};
    if (fi__guard_is(fi__dim(x, last), 2)) y.imaginary = fi__fixed_slice(g, x, last, 1, 1);
    fi__size dims[] = {fi__span(&x->shape, 0, axis), fi__dim(x, axis),
                       fi__span(&x->shape, axis + 1, last)};
    return fi__complex_reshape(g, y, 3, dims);
}

static fi__value fi__transform_axis(fi__graph *g, const fi__onnx_call *call, fi__value x, int axis,
                                    fi__size length, bool is_inverse, bool is_one_sided) {
    FI__REQUIRE(call, fi__guard_above(length, 0) && !fi__guard_above(length, FI__MAX_ELEMENTS),
                "cannot transform a length of %lld", (long long)length.value);
    length = fi__bounded(length);
    fi__complex y = fi__complex_signal(g, call, x, axis);
    FI__REQUIRE(call, !is_one_sided || is_inverse == (y.imaginary != NULL),
                "a one-sided transform needs %s input", is_inverse ? "complex" : "real");
    bool gives_real = is_one_sided && is_inverse;
    y = gives_real ? fi__mirrored_spectrum(g, y, length) : fi__with_length(g, y, length);
    y = (fi__is_smooth(length) ? fi__smooth_fourier : fi__chirp_fourier)(g, y, is_inverse ? 1 : -1);
    if (is_one_sided && !is_inverse) y = fi__lower_half(g, y, length);
    /* A length of 1 has no stage to make it complex. */
    if (!y.imaginary) y.imaginary = fi__full(g, y.real->type, &y.real->shape, 0);

    fi__shape shape = x->shape;
    shape.dims[axis] = fi__dim(y.real, 1);
    shape.dims[shape.rank - 1] = fi__fixed(1);
    fi__value parts[] = {y.real, y.imaginary};
    for (int i = 0; i < 2; i++) {
        fi__value scaled =
            is_inverse ? fi__times_real(g, parts[i], fi__ratio(fi__fixed(1), length)) : parts[i];
        parts[i] = fi__reshape(g, fi__cast(g, scaled, x->type), &shape);
    }
    return fi__concat(g, parts, gives_real ? 1 : 2, shape.rank - 1);
}

static fi__size fi__known_length(const fi__onnx_call *call, int input, fi__size fallback) {
    return call->in[input] ? fi__known_size(call, input) : fallback;
}

/* The variant is the default axis. */
static fi__value fi__import_dft(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int64_t named = fi__int_attribute(call, "axis", call->variant);
    if (call->input_count > 2 && call->in[2]) named = fi__known_number(call, 2, FI_I64).integer;
    int axis = fi__resolve_axis(call, named, fi__rank(x));
    FI__REQUIRE(call, axis < fi__rank(x) - 1, "the last axis holds parts of complex numbers");
    bool is_inverse = fi__int_attribute(call, "inverse", 0) != 0;
    bool is_one_sided = fi__int_attribute(call, "onesided", 0) != 0;
    fi__size natural = fi__dim(x, axis);
    if (is_inverse && is_one_sided) natural = fi__size_times(fi__size_plus(natural, -1), 2);
    return fi__transform_axis(g, call, x, axis, fi__known_length(call, 1, natural), is_inverse,
                              is_one_sided);
}

static fi__value fi__import_stft(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], window = call->in[2];
    /* PyTorch leaves out the last axis of a real signal. */
    FI__REQUIRE(call, fi__rank(x) == 2 || fi__rank(x) == 3, "its signal is %s, not of rank 3",
                fi__dims_text(call, x));
    int64_t step = fi__known_number(call, 1, FI_I64).integer;
    fi__size samples = fi__dim(x, 1),
             length = fi__known_length(call, 3, window ? fi__count(window) : samples);
    FI__REQUIRE(call, step > 0 && fi__guard_above(length, 0) && fi__guard_at_most(length, samples),
                "frames of %lld, %lld apart, do not fit a signal of %lld", (long long)length.value,
                (long long)step, (long long)samples.value);
    FI__REQUIRE(call, !window || fi__guard_equal(fi__count(window), length),
                "a window of %s does not fit frames of %lld", fi__dims_text(call, window),
                (long long)length.value);
    fi__size steps = fi__size_over(fi__size_sub(samples, length), step);
    fi__size dims[] = {fi__dim(x, 0), fi__size_plus(steps, 1), length,
                       fi__span(&x->shape, 2, fi__rank(x))};
    fi__shape shape = fi__make_shape(g->job, 4, dims);
    fi__view_rule framing = {{fi__fixed(0)}, {1, step, 1, 1}, {0, 1, 1, 2}};
    fi__value frames = fi__view(g, x, &shape, &framing);
    if (window) frames = fi__mul(g, frames, fi__along(g, window, 2, 4));
    return fi__transform_axis(g, call, frames, 2, length, false,
                              fi__int_attribute(call, "onesided", 1) != 0);
}

/* ---- Windows and filter banks ---- */

enum { FI__HANN, FI__HAMMING, FI__BLACKMAN };

static fi__value fi__import_cosine_window(fi__graph *g, const fi__onnx_call *call) {
    static const double harmonics[][3] = {
        {0.5, -0.5, 0}, {25 / 46.0, -21 / 46.0, 0}, {0.42, -0.5, 0.08}};
    const double *weights = harmonics[call->variant];
    fi_type type = fi__type_attribute(call, "output_datatype", FI_F32);
    fi__size size = fi__known_size(call, 0);
    fi__value position = fi__iota(g, type == FI_F32 || fi__is_half(type) ? FI_F32 : FI_F64, size);
    fi__size period = fi__int_attribute(call, "periodic", 1) ? size : fi__size_plus(size, -1);
    fi__value y = fi__scalar(g, position->type, weights[0]);
    for (int i = 1; i < 3 && weights[i] != 0; i++) {
        fi__value wave = fi__rotation(g, position, i, fi__size_max(period, fi__fixed(1))).real;
        y = fi__add(g, y, fi__times(g, wave, weights[i]));
    }
    return fi__cast(g, y, type);
}

static fi__value fi__hertz_input(fi__graph *g, const fi__onnx_call *call, int input) {
    return fi__reshape_to(g, fi__cast(g, call->in[input], FI_F64), 0, NULL);
}

static fi__value fi__import_mel_weights(fi__graph *g, const fi__onnx_call *call) {
    /* Pitch is in proportion to log(1 + frequency / corner). */
    const double corner = 700;
    int64_t bands = fi__known_number(call, 0, FI_I64).integer;
    int64_t length = fi__known_number(call, 1, FI_I64).integer;
    FI__REQUIRE(call, length >= 0, "its DFT length is negative");
    fi__value band = fi__iota_along(g, FI_F64, fi__fixed(bands), 1, 2);
    fi__value bin = fi__iota_along(g, FI_F64, fi__fixed(length / 2 + 1), 0, 2);
    fi__value low = fi__log1p(g, fi__over(g, fi__hertz_input(g, call, 3), corner));
    fi__value high = fi__log1p(g, fi__over(g, fi__hertz_input(g, call, 4), corner));
    fi__value spacing = fi__over(g, fi__sub(g, high, low), (double)bands + 2);
    fi__value marks[3]; /* the bins in which each triangle starts, peaks and ends */
    for (int i = 0; i < 3; i++) {
        fi__value pitch = fi__add(g, low, fi__mul(g, fi__plus(g, band, i), spacing));
        fi__value scaled =
            fi__times(g, fi__unary(g, FI__EXPM1, pitch), corner * ((double)length + 1));
        marks[i] = fi__unary(g, FI__FLOOR, fi__div(g, scaled, fi__hertz_input(g, call, 2)));
    }
    fi__value foot = fi__where(g, fi__binary(g, FI__LESS, bin, marks[1]), marks[0], marks[2]);
    fi__value distance = fi__abs(g, fi__sub(g, bin, marks[1]));
    /* A side with no width still has its peak. */
    fi__value width = fi__with_scalar(g, FI__MAX, fi__abs(g, fi__sub(g, foot, marks[1])), 1);
    fi__value height = fi__div(g, fi__sub(g, width, distance), width);
    return fi__cast(g, fi__with_scalar(g, FI__MAX, height, 0),
                    fi__type_attribute(call, "output_datatype", FI_F32));
}

#define FI__DFT_ATTRIBUTES "inverse=0|1 onesided=0|1"
#define FI__WINDOW_FUNCTION_ATTRIBUTES "output_datatype:type periodic=0|1"

static const fi__operator fi__signal_rows[] = {
    {"DFT", fi__import_dft, 1, 17, 1, 2, 1, FI__KNOWN(1), FI__DFT_ATTRIBUTES " axis:int"},
    {"DFT", fi__import_dft, -2, 20, 1, 3, 1, FI__KNOWN(1) | FI__KNOWN(2), FI__DFT_ATTRIBUTES},
    {"STFT", fi__import_stft, 0, 17, 2, 4, 1, FI__KNOWN(1) | FI__KNOWN(3), "onesided=0|1"},
    {"HannWindow", fi__import_cosine_window, FI__HANN, 17, 1, 1, 1, FI__KNOWN(0),
     FI__WINDOW_FUNCTION_ATTRIBUTES},
    {"HammingWindow", fi__import_cosine_window, FI__HAMMING, 17, 1, 1, 1, FI__KNOWN(0),
     FI__WINDOW_FUNCTION_ATTRIBUTES},
    {"BlackmanWindow", fi__import_cosine_window, FI__BLACKMAN, 17, 1, 1, 1, FI__KNOWN(0),
     FI__WINDOW_FUNCTION_ATTRIBUTES},
    {"MelWeightMatrix", fi__import_mel_weights, 0, 17, 5, 5, 1, FI__KNOWN(0) | FI__KNOWN(1),
     "output_datatype:type"},
};
FI__DEFINE_FAMILY(fi__signal_operators, fi__signal_rows)
