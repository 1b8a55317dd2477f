"""Attention, however it is spelled, is one launch that gives ONNX Runtime's values.

Most cases share a head width and a precision, and so a few kernels.
"""

import re

import numpy as np
import pytest
from harness import ROOT, Model, assert_l2, oracle, stage
from onnx import TensorProto
from passes.test_passes import check_values_kept

BATCH, HEADS, LENGTH, WIDTH = 2, 3, 37, 8
LOWEST = np.finfo(np.float32).min
EXACT = "--noTF32"
LIMITS = {EXACT: 1e-5, "": 1e-3, "--fp16": 1.5e-3, "--bf16": 1e-2}


class Attention(Model):
    """Its methods are the parts of attention, in their plainest spelling."""

    def __init__(self, dtype=np.float32):
        super().__init__()
        self.dtype = dtype
        self.random = np.random.default_rng(0)

    def array(self, *shape):
        return self.random.standard_normal(shape).astype(self.dtype)

    def noise(self, *shape):
        return self.input(self.array(*shape))

    def operands(self, heads=(BATCH, HEADS), queries=LENGTH, keys=LENGTH, width=WIDTH):
        return [self.noise(*heads, length, width) for length in (queries, keys, keys)]

    def times(self, x, factor):
        return self.node("Mul", x, self.dtype(factor))

    def reshape(self, x, *shape):
        return self.node("Reshape", x, list(shape))

    def permute(self, x, *order):
        return self.node("Transpose", x, perm=order)

    def scores(self, q, k, rank=4, width=WIDTH):
        transposed = self.permute(k, *range(rank - 2), rank - 1, rank - 2)
        return self.times(self.node("MatMul", q, transposed), width**-0.5)

    def attend(self, scores, v):
        return self.node("MatMul", self.node("Softmax", scores), v)

    def split(self, x, heads=HEADS, width=WIDTH):
        return self.permute(self.reshape(x, 0, 0, heads, width), 0, 2, 1, 3)

    def merge(self, x):
        return self.reshape(self.permute(x, 0, 2, 1, 3), 0, 0, -1)

    def masked(self, mask):
        """Whole attention, with `mask` applied to its scores."""
        q, k, v = self.operands()
        return self.attend(mask(self.scores(q, k)), v)


def triangle(length=LENGTH):
    return np.tril(np.ones((1, 1, length, length), bool))


def left_padding(length=LENGTH):
    """More than a step of keys is hidden from the first sequence."""
    return (np.arange(length) >= np.array([[length - 3], [2]])).reshape(BATCH, 1, 1, length)


def additive(keep, fill, dtype=np.float32):
    return np.where(keep, 0, fill).astype(dtype)


def tactics(cpu, model, *flags, **options):
    launches = cpu.inspect(model, *flags, **options)
    return [launch["tactic"].split(".")[0] for launch in launches]


SPELLINGS = []


def spelling(*launches):
    """Registers a function that returns a model's output. `launches` come before attention's."""

    def register(spell):
        SPELLINGS.append(pytest.param(spell, [*launches, "attention"], id=spell.__name__))
        return spell

    return register


# ---- Scales and softmaxes ----


@spelling()
def scale_on_scores(m):
    return m.masked(lambda scores: m.node("Div", scores, np.float32(0.7)))


@spelling()
def no_scale(m):
    q, k, v = m.operands()
    return m.attend(m.node("MatMul", q, m.permute(k, 0, 1, 3, 2)), v)


@spelling()
def scale_on_queries_before_the_split(m):
    q, k, v = (m.noise(BATCH, LENGTH, HEADS * WIDTH) for _ in range(3))
    q = m.split(m.node("Mul", np.float32(0.3), q))
    return m.merge(m.attend(m.node("MatMul", q, m.permute(m.split(k), 0, 1, 3, 2)), m.split(v)))


@spelling()
def scale_on_keys(m):
    q, k, v = m.operands()
    return m.attend(m.node("MatMul", q, m.permute(m.times(k, 0.3), 0, 1, 3, 2)), v)


@spelling()
def scale_from_shape_on_both_with_a_hidden_transpose(m):
    q, k, v = m.operands()
    width = m.node("Cast", m.node("Shape", q, start=-1), to=TensorProto.FLOAT)
    root = m.node("Sqrt", m.node("Div", np.float32(1), m.node("Sqrt", width)))
    k = m.reshape(m.permute(m.reshape(k, -1, LENGTH, WIDTH), 0, 2, 1), BATCH, HEADS, WIDTH, LENGTH)
    return m.attend(m.node("MatMul", m.node("Mul", q, root), m.node("Mul", k, root)), v)


@spelling()
def casts_that_do_nothing(m):
    def cast(x):
        return m.node("Cast", x, to=TensorProto.FLOAT)

    q, k, v = map(cast, m.operands())
    return m.node("MatMul", cast(m.node("Softmax", cast(m.scores(q, k)))), v)


@spelling()
def softmax_by_hand(m):
    q, k, v = m.operands()
    scores = m.scores(q, k)
    weights = m.node("Exp", m.node("Sub", scores, m.node("ReduceMax", scores, [-1])))
    total = m.node("Unsqueeze", m.node("ReduceSum", weights, [-1], keepdims=0), [-1])
    return m.node("MatMul", m.node("Div", weights, total), v)


@spelling()
def softmax_by_a_reciprocal(m):
    q, k, v = m.operands()
    weights = m.node("Exp", m.scores(q, k))
    inverse = m.node("Reciprocal", m.node("ReduceSum", weights, [-1]))
    return m.node("MatMul", m.node("Mul", inverse, weights), v)


@spelling()
def softmax_on_flattened_rows(m):
    q, k, v = m.operands()
    weights = m.node("Softmax", m.reshape(m.scores(q, k), -1, LENGTH))
    return m.node("MatMul", m.reshape(weights, BATCH, HEADS, LENGTH, LENGTH), v)


@spelling()
def einsum(m):
    q, k, v = (m.noise(BATCH, LENGTH, HEADS, WIDTH) for _ in range(3))
    weights = m.node("Softmax", m.node("Einsum", q, k, equation="bqhw,bkhw->bhqk"))
    return m.node("Einsum", weights, v, equation="bhqk,bkhw->bqhw")


# ---- Shapes ----


@spelling()
def slices_of_one_tensor(m):
    q, k, v = m.node(
        "Split", m.noise(BATCH, 70, 3 * HEADS * WIDTH), axis=2, num_outputs=3, outputs=3
    )
    return m.merge(m.attend(m.scores(m.split(q), m.split(k)), m.split(v)))


@spelling()
def cross_attention(m):
    q, k, v = m.operands(queries=5, keys=77)
    return m.attend(m.scores(q, k), v)


@spelling()
def one_query(m):
    q, k, v = m.operands(queries=1, keys=64)
    return m.attend(m.scores(q, k), v)


@spelling()
def rank_3_with_heads_in_the_batch(m):
    q, k, v = (
        m.reshape(m.split(m.noise(BATCH, LENGTH, HEADS * WIDTH)), -1, LENGTH, WIDTH)
        for _ in range(3)
    )
    return m.merge(m.reshape(m.attend(m.scores(q, k, rank=3), v), BATCH, HEADS, LENGTH, WIDTH))


@spelling()
def rank_3_with_positions_first(m):
    q, k, v = (m.permute(m.noise(LENGTH, BATCH * HEADS, WIDTH), 1, 0, 2) for _ in range(3))
    return m.reshape(m.permute(m.attend(m.scores(q, k, rank=3), v), 1, 0, 2), LENGTH, BATCH, -1)


@spelling()
def rank_5_with_a_bias_for_each_window(m):
    q, k, v = m.operands(heads=(2, 3, 2), queries=9, keys=9)
    return m.attend(m.node("Add", m.scores(q, k, rank=5), m.noise(3, 1, 9, 9)), v)


@spelling()
def grouped_queries_by_expand(m):
    def repeated():
        x = m.node("Unsqueeze", m.split(m.noise(BATCH, LENGTH, 2 * WIDTH), heads=2), [2])
        return m.reshape(m.node("Expand", x, [1, 1, 3, 1, 1]), BATCH, 6, LENGTH, WIDTH)

    q = m.split(m.noise(BATCH, 11, 6 * WIDTH), heads=6)
    return m.merge(m.attend(m.scores(q, repeated()), repeated()))


@spelling()
def grouped_queries_by_broadcasting(m):
    q, k, v = m.noise(2, 2, 3, 5, WIDTH), m.noise(2, 2, 1, 9, WIDTH), m.noise(2, 2, 1, 9, WIDTH)
    return m.attend(m.scores(q, k, rank=5), v)


@spelling()
def one_key_head_for_all(m):
    q, k, v = m.noise(1, HEADS, LENGTH, WIDTH), *(m.noise(1, 1, LENGTH, WIDTH) for _ in range(2))
    scores = m.node("Add", m.scores(q, k), additive(triangle(), -np.inf))
    return m.merge(m.attend(scores, v))


@spelling()
def narrower_values(m):
    q, k, _ = m.operands()
    return m.merge(m.attend(m.scores(q, k), m.noise(BATCH, HEADS, LENGTH, 4)))


@spelling("map")
def grouped_queries_with_a_cache(m):
    def repeated():
        joined = m.node("Concat", m.noise(BATCH, 2, 30, WIDTH), m.noise(BATCH, 2, 1, WIDTH), axis=2)
        x = m.node("Expand", m.node("Unsqueeze", joined, [2]), [1, 1, 2, 1, 1])
        return m.reshape(x, BATCH, 4, 31, WIDTH)

    return m.attend(m.scores(m.noise(BATCH, 4, 1, WIDTH), repeated()), repeated())


# ---- Masks ----


def additive_spelling(name, keep, fill):
    def spell(m):
        return m.masked(lambda scores: m.node("Add", scores, m.input(additive(keep, fill))))

    spell.__name__ = f"additive_{name}_{fill:g}"
    spelling()(spell)


def where_spelling(name, keep, fill):
    def spell(m):
        return m.masked(lambda scores: m.node("Where", m.input(keep), scores, np.float32(fill)))

    spell.__name__ = f"where_{name}_{fill:g}"
    spelling()(spell)


for hidden in (-np.inf, LOWEST, -65504):
    additive_spelling("causal", triangle(), hidden)
    additive_spelling("padding", left_padding(), hidden)
    where_spelling("causal", triangle(), hidden)
    where_spelling("padding", left_padding(), hidden)


@spelling()
def where_causal_then_left_padding(m):
    """A row that sees only padding ties with the later keys, and attends to those too."""

    def mask(scores):
        causal = m.node("Where", triangle(), scores, LOWEST)
        return m.node("Add", causal, m.input(additive(left_padding(), LOWEST)))

    return m.masked(mask)


@spelling()
def left_padding_then_masked_fill(m):
    def mask(scores):
        padded = m.node("Add", m.input(additive(left_padding(), LOWEST)), scores)
        return m.node("Where", m.node("Not", m.input(triangle())), LOWEST, padded)

    return m.masked(mask)


@spelling("map")
def two_additive_masks_that_overflow(m):
    def mask(scores):
        causal = m.node("Add", scores, additive(triangle(), LOWEST))
        return m.node("Add", causal, m.input(additive(left_padding(), LOWEST)))

    return m.masked(mask)


@spelling("map")
def two_masked_fills(m):
    def mask(scores):
        causal = m.node("Where", m.input(~triangle()), LOWEST, scores)
        return m.node("Where", m.input(left_padding()), causal, LOWEST)

    return m.masked(mask)


@spelling("map")
def biases_on_both_sides_of_a_mask(m):
    def mask(scores):
        scores = m.node("Add", scores, m.noise(HEADS, 1, LENGTH))
        scores = m.node("Where", m.input(left_padding()), scores, np.float32(-1))
        return m.node("Sub", m.times(scores, 2), m.noise(LENGTH))

    return m.masked(mask)


def positions(m, count, axis, start=0):
    return m.node("Unsqueeze", m.node("Range", *np.array([start, start + count, 1])), [axis])


def trilu_bias(m, queries, keys, diagonal, fill):
    ones = m.node("Expand", np.float32(1), [queries, keys])
    is_hidden = m.node("Equal", m.node("Trilu", ones, np.int64(diagonal), upper=0), np.float32(0))
    return m.node("Where", is_hidden, np.float32(fill), np.float32(0))


@spelling()
def causal_by_trilu(m):
    q, k, v = m.operands(heads=(1, 1), queries=140, keys=150)
    return m.attend(m.node("Add", m.scores(q, k), trilu_bias(m, 140, 150, 10, -np.inf)), v)


@spelling("map")
def causal_by_trilu_with_left_padding(m):
    padding = m.input(additive(left_padding(), LOWEST))
    bias = m.node("Add", trilu_bias(m, LENGTH, LENGTH, 0, LOWEST), padding)
    return m.masked(lambda scores: m.node("Add", scores, bias))


def compared_spelling(operator, rows_first, fill):
    def spell(m):
        pair = positions(m, LENGTH, 1, start=2), positions(m, LENGTH, 0)
        is_seen = m.node(operator, *pair[:: 1 if rows_first else -1])
        is_seen = m.node("And", is_seen, m.input(~left_padding()))
        return m.masked(lambda scores: m.node("Where", is_seen, scores, np.float32(fill)))

    spell.__name__ = f"positions_{operator}_{rows_first}_{fill:g}"
    spelling("map")(spell)


compared_spelling("GreaterOrEqual", True, -np.inf)
compared_spelling("Less", False, -np.inf)
compared_spelling("Less", True, LOWEST)
compared_spelling("GreaterOrEqual", False, LOWEST)


@spelling("map")
def a_scale_for_each_head(m):
    return m.masked(lambda scores: m.node("Mul", m.noise(HEADS, 1, 1), scores))


def test_a_long_causal_mask_is_never_written_out(cpu, tmp_path):
    m, length = Attention(np.float16), 16384
    q, k, v = (m.input(np.float16(0), shape=[2, 5, length, 64]) for _ in range(3))
    bias = m.node("Cast", trilu_bias(m, length, length, 0, -np.inf), to=TensorProto.FLOAT16)
    m.output(m.attend(m.node("Add", m.scores(q, k), bias), v))
    cpu.execute(cpu.program, "inspect", *stage(m, {}, tmp_path), "--arch=sm_90")
    assert float(re.search(r"activations +([\d.]+) MiB", cpu.log)[1]) < 1


@spelling()
def a_slice_of_a_stored_triangle(m):
    q, k, v = (m.input(m.array(1, 2, 48, WIDTH), shape=[1, 2, "n", WIDTH]) for _ in range(3))
    length = m.node("Shape", q, start=2, end=3)
    ends = m.node("Concat", length, length, axis=0)
    stored = m.node("Slice", triangle(64).astype(np.uint8), [0, 0], ends, [2, 3])
    keep = m.node("Cast", stored, to=TensorProto.BOOL)
    return m.attend(m.node("Where", keep, m.scores(q, k), LOWEST), v)


@spelling()
def padding_expanded_to_heads_in_the_batch(m):
    q, k, v = m.operands(heads=(BATCH * HEADS,))
    mask = m.node("Expand", m.input(additive(left_padding(), LOWEST)), [1, HEADS, LENGTH, 1])
    return m.attend(m.node("Add", m.scores(q, k, rank=3), m.reshape(mask, -1, LENGTH, LENGTH)), v)


@spelling()
def masks_that_are_not_dense_along_the_keys(m):
    def mask(scores):
        scores = m.node("Add", scores, m.permute(m.noise(LENGTH, LENGTH), 1, 0))
        return m.node("Where", m.input(m.array(BATCH, 1, LENGTH, 1) > 0), scores, LOWEST)

    return m.masked(mask)


def with_empty_rows(m):
    q, k, v = m.operands()
    mask = m.input(additive(triangle() & left_padding(), -np.inf))
    return m.node("Softmax", m.node("Add", m.scores(q, k), mask)), v


@spelling()
def empty_rows_give_nan(m):
    return m.node("MatMul", *with_empty_rows(m))


@spelling()
def empty_rows_give_zeros(m):
    weights, v = with_empty_rows(m)
    return m.node("MatMul", m.node("Where", m.node("IsNaN", weights), np.float32(0), weights), v)


@pytest.mark.parametrize(("spell", "launches"), SPELLINGS)
def test_a_spelling_is_fused(cpu, gpu, tmp_path, spell, launches):
    model = Attention()
    model.output(spell(model))
    assert tactics(cpu, model, EXACT) == launches
    assert_l2(gpu.run(model, EXACT), oracle(model), LIMITS[EXACT])
    if gpu.is_real:  # where 16 bits may have a kernel of their own
        assert_l2(gpu.run(model, "--fp16"), oracle(model), LIMITS["--fp16"])
    if spell is not a_slice_of_a_stored_triangle:  # the checker takes only fixed shapes
        check_values_kept(cpu, model, tmp_path, LIMITS[EXACT])


def test_the_launch_names_all_that_it_absorbed(cpu):
    model = Attention()
    model.output(scale_on_queries_before_the_split(model))
    (launch,) = cpu.inspect(model)
    assert launch["nodes"] == [node.name for node in model.nodes]


# ---- What must stay unfused ----


def probabilities_read_twice(m):
    q, k, v = m.operands()
    weights = m.node("Softmax", m.scores(q, k))
    return m.node("Add", m.node("MatMul", weights, v), m.node("MatMul", weights, k))


def scores_that_are_an_output(m):
    return m.masked(m.output)


def softmax_over_the_queries(m):
    q, k, v = m.operands()
    return m.node("MatMul", m.node("Softmax", m.scores(q, k), axis=2), v)


def a_head_of_512(m):
    q, k, v = m.operands(heads=(1, 1), width=512)
    return m.attend(m.scores(q, k, width=512), v)


@pytest.mark.parametrize(
    "spell",
    [probabilities_read_twice, scores_that_are_an_output, softmax_over_the_queries, a_head_of_512],
)
def test_what_is_not_fused(cpu, spell):
    model = Attention()
    model.output(spell(model))
    assert "attention" not in tactics(cpu, model)


# ---- Precisions and sizes ----


def check(cpu, gpu, model, flag):
    flags = [flag] if flag else []
    assert tactics(cpu, model, *flags).count("attention") == 1
    assert_l2(gpu.run(model, *flags), oracle(model), LIMITS[flag])


def plain(heads, queries, keys, width):
    model = Attention()
    q, k, v = model.operands((1, heads), queries, keys, width)
    model.output(model.merge(model.attend(model.scores(q, k, width=width), v)))
    return model


@pytest.mark.parametrize(
    ("flag", "width"), [("--fp16", 40), ("--fp16", 256), ("--bf16", 20), ("", 13), (EXACT, 256)]
)
def test_precisions_and_widths(cpu, gpu, flag, width):
    check(cpu, gpu, plain(2, 19, 77, width), flag)


@pytest.mark.parametrize("flag", ["--fp16", ""])
def test_the_widest_head_fits_a_card_with_99_kib(emulator, flag):
    model = plain(1, 33, 40, 256)
    outputs = emulator.run(model, *filter(None, [flag]), EMULATOR_CAPABILITY=89)
    assert_l2(outputs, oracle(model), LIMITS[flag])


def test_many_queries_take_the_larger_tile(cpu, gpu):
    model = plain(200, 70, 5, 8)
    launches = cpu.inspect(model, "--fp16", "--portable")
    assert "attention.mma.128x64" in [launch["tactic"] for launch in launches]
    assert_l2(gpu.run(model, "--fp16", "--portable"), oracle(model), LIMITS["--fp16"])


@pytest.mark.parametrize(
    ("heads", "width", "flags", "tactic"),
    [
        (2, 40, ["--fp16"], "attention.wgmma.64x64"),
        (400, 40, ["--bf16"], "attention.wgmma.128x64"),
        (400, 80, ["--fp16"], "attention.wgmma.64x64"),
        (2, 40, ["--fp16", "--portable"], "attention.mma.64x64"),
        (2, 40, [], "attention.mma.64x32"),
    ],
)
def test_hopper_has_a_kernel_of_its_own_for_16_bits(cpu, heads, width, flags, tactic):
    launches = cpu.inspect(plain(heads, 130, 5, width), *flags, architecture="sm_90")
    assert launches[-1]["tactic"] == tactic


@pytest.mark.real_gpu
@pytest.mark.parametrize("flag", ["--fp16", "--bf16"])
@pytest.mark.parametrize("width", [8, 12, 24, 32, 48, 56, 72, 128, 160, 200])
def test_each_width_of_panel_and_number_of_steps(gpu, flag, width):
    model = Attention()
    for heads, queries, keys in [(1, 1, 1), (3, 70, 64), (2, 33, 129), (400, 130, 330)]:
        q, k, v = model.operands((1, heads), queries, keys, width)
        model.output(model.attend(model.scores(q, k, width=width), v))
    assert_l2(gpu.run(model, flag), oracle(model), LIMITS[flag])


@pytest.mark.parametrize(
    ("flag", "width"),
    [("--fp16", WIDTH), pytest.param("--fp16", 64, marks=pytest.mark.real_gpu), ("", WIDTH)],
)
def test_a_nan_stays_in_its_head_and_behind_its_mask(gpu, flag, width):
    model = Attention()
    q, k, v = model.operands(width=width)
    scores = model.scores(q, k, width=width)
    y = model.output(model.attend(model.node("Where", triangle(), scores, np.float32(-np.inf)), v))
    # The first two lie just past the ragged last tile of another head.
    model.feeds[q][0, 1, 0, 0] = model.feeds[v][1, 0, 0, 0] = model.feeds[k][1, 2, 20, 3] = np.nan
    assert_l2(gpu.run(model, *filter(None, [flag]))[y], oracle(model)[y], LIMITS[flag])


def test_a_huge_finite_mask_survives_fp16(cpu, gpu):
    model = Attention()
    q, k, v = model.operands(keys=80)
    keep = left_padding(80).astype(np.float32)
    keep[1] = 0
    bias = model.times(model.node("Sub", np.float32(1), model.input(keep)), -1e12)
    model.output(model.attend(model.node("Add", model.scores(q, k), bias), v))
    assert all(np.isfinite(array).all() for array in oracle(model).values())
    check(cpu, gpu, model, "--fp16")


def test_a_float16_model_with_a_float32_softmax(cpu, gpu):
    model = Attention(np.float16)
    q, k, v = model.operands(keys=80)
    mask = model.input(additive(left_padding(80), -65504, np.float16))
    scores = model.node("Cast", model.node("Add", model.scores(q, k), mask), to=TensorProto.FLOAT)
    weights = model.node("Cast", model.node("Softmax", scores), to=TensorProto.FLOAT16)
    model.output(model.node("MatMul", weights, v))
    assert tactics(cpu, model) == ["attention"]
    assert_l2(gpu.run(model), oracle(model), LIMITS["--fp16"])


def test_float16_operands_of_float32_attention(cpu, gpu):
    """Its result is stored in the type in which it is read, with no copy."""
    model = Attention(np.float16)
    q, k, v = (model.node("Cast", x, to=TensorProto.FLOAT) for x in model.operands())
    model.dtype = np.float32
    model.output(model.attend(model.scores(q, k), v))
    assert tactics(cpu, model) == ["attention"]
    assert_l2(gpu.run(model), oracle(model), LIMITS["--fp16"])


def projected(batch, heads, length, width):
    """A layer: three projections, attention, and a fourth."""
    model, channels = Attention(), heads * width
    x = model.noise(batch, length, channels)

    def project(y):
        return model.node("MatMul", y, model.array(channels, channels) / np.float32(channels**0.5))

    q, k, v = (model.split(project(x), heads, width) for _ in range(3))
    model.output(project(model.merge(model.attend(model.scores(q, k, width=width), v))))
    return model


@pytest.mark.parametrize("flag", ["--fp16", EXACT])
def test_heads_are_split_and_merged_with_no_copy(cpu, flag):
    launches = cpu.inspect(projected(2, 4, 50, 40), flag, "--tactic=gemm")
    (at,) = (i for i, launch in enumerate(launches) if launch["tactic"].startswith("attention"))
    before, after = launches[at - 1], launches[at + 1]
    assert before["tactic"].startswith("gemm")
    assert after["tactic"].startswith("gemm")
    assert sum(name.startswith("MatMul") for name in before["nodes"]) == 3
    assert sum(name.startswith("MatMul") for name in after["nodes"]) == 1


@pytest.mark.parametrize(("batch", "sharing"), [(1, 1), (1, 3), (2, 1), (2, 3)])
def test_one_launch_stores_the_caches_and_their_16_bit_copies(cpu, gpu, batch, sharing):
    m = Attention()

    def cached():
        joined = m.node("Concat", m.noise(batch, 2, 30, WIDTH), m.noise(batch, 2, 1, WIDTH), axis=2)
        m.output(joined)
        x = m.node("Expand", m.node("Unsqueeze", joined, [2]), [1, 1, sharing, 1, 1])
        return m.reshape(x, batch, 2 * sharing, 31, WIDTH)

    queries = m.noise(batch, 2 * sharing, 1, WIDTH)
    m.output(m.attend(m.scores(queries, cached()), cached()))
    assert tactics(cpu, m, "--fp16") == ["map", "map", "attention"]
    assert_l2(gpu.run(m, "--fp16"), oracle(m), LIMITS["--fp16"])


def test_long_self_attention_needs_little_memory(cpu, tmp_path):
    arguments = stage(projected(2, 5, 16384, 64), None, tmp_path)
    assert cpu.execute(cpu.program, "inspect", *arguments, "--arch=sm_90").returncode == 0
    assert float(re.findall(r"activations +([\d.]+) MiB", cpu.log)[0]) * 2**20 < 200e6


@pytest.mark.parametrize(
    ("name", "count"), [("bert_base", 2), ("gpt2", 2), ("gptj_tiny", 2), ("rvc", 0)]
)
def test_exported_models_are_recognised(cpu, name, count):
    folder = ROOT / "tests/fixtures" / name
    found = tactics(cpu, folder / "model.onnx", f"--inputDir={folder / 'inputs'}", "--fp16")
    assert found.count("attention") == count


@pytest.mark.real_gpu
@pytest.mark.parametrize("flag", LIMITS)
@pytest.mark.parametrize(
    "shape",
    [
        (8, 4096, 4096, 40),
        (16, 4096, 77, 40),
        (32, 1024, 1024, 80),
        (16, 256, 256, 160),
        (40, 1000, 999, 64),
        (4, 333, 515, 128),
        (2, 300, 300, 256),
        (64, 500, 500, 8),
        (4, 1, 20000, 64),
    ],
    ids=str,
)
def test_large_heads(cpu, gpu, shape, flag):
    check(cpu, gpu, plain(*shape), flag)


@pytest.mark.real_gpu
@pytest.mark.parametrize("flag", LIMITS)
@pytest.mark.parametrize(("heads", "length"), [(6, 512), (6, 509), (64, 256)])
def test_large_masks(cpu, gpu, heads, length, flag):
    model = Attention()
    q, k, v = model.operands((BATCH, heads), length, length, 64)
    scores = model.node("Where", triangle(length), model.scores(q, k, width=64), LOWEST)
    scores = model.node("Add", scores, model.input(additive(left_padding(length), LOWEST)))
    model.output(model.attend(scores, v))
    check(cpu, gpu, model, flag)
