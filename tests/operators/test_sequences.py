"""Running totals, random numbers, scatters and gathers: values on both devices, and launches."""

import numpy as np
import pytest
from harness import BFLOAT16, Model, assert_close, assert_l2, oracle
from onnx import TensorProto


def whole_numbers(shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def tactics(device, model, *flags):
    return [launch["tactic"] for launch in device.inspect(model, *flags, architecture="sm_90")]


# ---- CumSum ----


def scans(cases, dtype=np.float32):
    """A model with a CumSum for each shape and axis, and its outputs."""
    model, expected = Model(), {}
    for shape, axis in cases:
        x = whole_numbers(shape, dtype)
        y = model.output(model.node("CumSum", model.input(x), np.int64(axis)))
        expected[y] = np.cumsum(x.astype(np.int64), axis).astype(dtype)
    return model, expected


ROWS = [((1,), 0), ((2,), 0), ((700, 3), 1), ((5, 64), -1), ((7, 1001), 1), ((2, 5000, 1), 1)]
COLUMNS = [((2, 300), 0), ((3, 50, 2), 1), ((2, 70, 3, 11), 1), ((300, 64), 0), ((9, 5, 4), -2)]
CHUNKED = [((40_000,), 0), ((2, 20_001), 1), ((700, 40), 0), ((2, 5_000, 3), 1)]


def test_cumsum_of_any_shape(device):
    model, expected = scans(ROWS + COLUMNS + CHUNKED)
    assert_close(device.run(model), expected, 0, 0)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64, np.int8, np.int64, np.uint32])
def test_cumsum_of_any_type(device, dtype):
    """Halves round only once, and integers wrap."""
    model, expected = scans([((3, 1001), 1), ((600, 19), 0)], dtype)
    assert_close(device.run(model), expected, 0, 0)


def test_cumsum_exclusive_and_reversed(device):
    model = Model()
    x = model.input(whole_numbers((3, 21, 1)))
    for axis, exclusive, reverse in [(1, 0, 1), (1, 1, 0), (0, 1, 1), (2, 1, 0)]:
        model.output(model.node("CumSum", x, np.int32(axis), exclusive=exclusive, reverse=reverse))
    assert_close(device.run(model), oracle(model), 0, 0)


def test_cumsum_of_views_and_weights_and_before_a_convolution(device):
    model, last = Model(), np.int64(-1)
    x = model.input(whole_numbers((2, 3, 7)))
    model.output(model.node("CumSum", model.node("Slice", x, [1], [2]), last))
    model.output(model.node("CumSum", model.node("Transpose", x), last))
    model.output(model.node("CumSum", whole_numbers((20_000,)), last))
    model.output(model.node("Conv", model.node("CumSum", x, last), whole_numbers((2, 3, 1))))
    assert_close(device.run(model), oracle(model), 0, 0)


def test_cumsum_passes_infinity_on_but_never_back(device):
    model, x = Model(), np.ones((2, 301), np.float32)
    x[0, 150] = np.inf
    y = model.output(model.node("CumSum", model.input(x), np.int64(1)))
    assert_close(device.run(model)[y], np.cumsum(x, 1), 0, 0)


def assert_accurate(device, shape, axis):
    model, x = Model(), np.random.default_rng(0).random(shape, np.float32)
    y = model.output(model.node("CumSum", model.input(x), np.int64(axis)))
    expected = np.cumsum(x, axis, np.float64).astype(np.float32)
    assert_close(device.run(model)[y], expected, rtol=4e-7, atol=0)


def test_cumsum_does_not_drift(device):
    assert_accurate(device, (100_000,), 0)


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((20_000_003,), 0), ((3, 3_000_001), 1), ((3000, 3001), 1), ((1_000_000, 12), 0)],
)
def test_cumsum_of_millions(gpu, shape, axis):
    assert_accurate(gpu, shape, axis)


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((1, 898, 1), 1, ["scan"]),
        ((1, 359_200, 1), 1, ["scan.totals", "scan"]),
        ((300, 20_000), 1, ["scan"]),
        ((20_000, 16), 0, ["scan.totals", "scan"]),
        ((64, 20_000), 0, ["scan"]),
    ],
)
def test_cumsum_is_one_launch_unless_rows_are_long_and_few(cpu, shape, axis, expected):
    assert tactics(cpu, scans([(shape, axis)])[0]) == expected


def test_lengths_share_scan_kernels(cpu):
    launches = cpu.inspect(scans(ROWS + COLUMNS + CHUNKED)[0])
    assert len({launch["source"] for launch in launches if "scan" in launch["tactic"]}) == 4


def test_cumprod(device):
    """Powers of two multiply exactly, and integers wrap."""
    model, expected = Model(26), {}
    cases = [((7, 1001), 1, np.float32), ((20_001,), 0, np.float32), ((700, 3), 0, np.float16)]
    for shape, axis, dtype in [*cases, ((3, 50), 1, np.int64)]:
        signs = np.where(whole_numbers(shape) < 0, -1, 1)
        scales = 3 if dtype == np.int64 else 2 ** np.diff(whole_numbers(shape), 1, axis, 0)
        x = (signs * scales).astype(dtype)
        y = model.output(model.node("CumProd", model.input(x), np.int64(axis)))
        expected[y] = np.cumprod(x, axis)
    x = model.input(np.float32([2, 3, 4]))
    y = model.output(model.node("CumProd", x, np.int64(0), exclusive=1, reverse=1))
    expected[y] = np.float32([12, 4, 1])
    assert_close(device.run(model), expected, 0, 0)


# ---- ScatterND, GatherND and ReverseSequence ----


def distinct_tuples(sizes, shape):
    """Index tuples of `shape`, about half of whose coordinates count from the end."""
    rng = np.random.default_rng(sizes)
    rows = rng.permutation(np.prod(sizes))[: np.prod(shape, dtype=int)].reshape(shape)
    tuples = np.stack(np.unravel_index(rows, sizes), -1)
    return tuples - rng.integers(0, 2, tuples.shape) * sizes


def add_scatter(model, shape, depth, batch, dtype=np.float32):
    tuples = model.input(distinct_tuples(shape[:depth], batch))
    updates = model.input(whole_numbers(batch + shape[depth:], dtype) + 10)
    data = model.input(whole_numbers(shape, dtype))
    return model.output(model.node("ScatterND", data, tuples, updates))


def test_scatter(device):
    model = Model()
    add_scatter(model, (9, 8), 1, (4,))
    add_scatter(model, (4, 5, 3), 2, (2, 3), np.float16)
    add_scatter(model, (3, 4, 50), 3, (300,), np.int64)
    add_scatter(model, (4, 2), 1, ())
    add_scatter(model, (4, 2), 1, (0,))
    assert_close(device.run(model), oracle(model), 0, 0)


def test_index_arithmetic_and_updates_fuse_into_the_scatter(device):
    model = Model()
    x, at = model.input(whole_numbers((6, 7))), model.input(np.arange(5).reshape(5, 1))
    tuples = model.node("Concat", model.node("Add", at, [1]), model.node("Neg", at), axis=-1)
    updates = model.node("Abs", model.input(whole_numbers((5,))))
    model.output(model.node("ScatterND", model.node("Neg", x), tuples, updates))
    assert_close(device.run(model), oracle(model), 0, 0)
    assert tactics(device, model) == ["map", "scatter"]


REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize(
    ("dtype", "reductions"),
    [
        (np.float32, "add mul min max"),
        (np.float16, "add"),
        (np.float64, "min"),
        (np.int64, "add max"),
        (np.int8, "mul min"),
        (np.bool_, "add mul"),
    ],
)
def test_scatter_reductions(device, dtype, reductions):
    model, expected = Model(), {}
    x, updates = whole_numbers((6, 5), dtype), whole_numbers((20, 5), dtype)
    rows = whole_numbers((20, 1), np.int64)
    if np.issubdtype(dtype, np.floating):
        x[1, 2] = updates[3, 4] = np.nan
    inputs = [model.input(array) for array in (x, rows, updates)]
    for reduction in reductions.split():
        y = model.output(model.node("ScatterND", *inputs, reduction=reduction))
        expected[y] = x.copy()
        with np.errstate(invalid="ignore"):
            REDUCTIONS[reduction].at(expected[y], rows[:, 0], updates)
    assert_close(device.run(model), expected, 0, 0)


def test_a_scattered_sum_of_halves_is_rounded_once(device):
    model = Model()
    inputs = np.zeros(2, np.float16), np.ones(3000, np.int32), np.ones(3000, np.float16)
    y = model.output(model.node("ScatterElements", *map(model.input, inputs), reduction="add"))
    assert device.run(model)[y].tolist() == [0, 3000]


def test_reverse_sequence(device):
    model = Model()
    x, lengths = model.input(whole_numbers((4, 4, 3))), model.input([4, 0, 1, 3])
    model.output(model.node("ReverseSequence", x, lengths))
    model.output(model.node("ReverseSequence", x, lengths, batch_axis=0, time_axis=1))
    assert_close(device.run(model), oracle(model), 0, 0)


def test_gather_nd(device):
    model = Model()
    x = model.input(whole_numbers((2, 4, 5, 3)))
    model.output(model.node("GatherND", x, model.input(distinct_tuples((2, 4), (3, 2)))))
    tuples = model.input(distinct_tuples((4, 5, 3), (2, 6)))
    model.output(model.node("GatherND", x, tuples, batch_dims=1))
    assert_close(device.run(model), oracle(model), 0, 0)
    assert tactics(device, model) == ["map", "map"]


def scatter_at(tuples, **attributes):
    model = Model()
    data, updates = model.input(np.zeros((3, 2), np.float32)), np.ones(1, np.float32)
    model.output(model.node("ScatterND", data, model.input(tuples), updates, **attributes))
    return model


def test_scatter_refusals(cpu):
    assert "ScatterND with reduction=mean" in cpu.refusal(scatter_at([[0, 1]], reduction="mean"))
    assert "do not fit" in cpu.refusal(scatter_at([[0, 1, 0]]))
    assert "updates are 1, not 1x2" in cpu.refusal(scatter_at([[0]]))


# ---- Random numbers ----

DRAWS = 20_000
LIMIT = 4.5 / np.sqrt(DRAWS)  # standard errors of a mean


def draws():
    model = Model()
    like = model.input(np.zeros((4, DRAWS // 4), np.float32))
    model.output(
        model.node("RandomUniform", shape=[DRAWS], low=-1.0, high=3.0, name="uniform"),
        model.node("RandomUniformLike", like, name="unit"),
        model.node("RandomNormal", shape=[DRAWS], mean=5.0, scale=2.0, name="normal"),
        model.node("RandomNormalLike", like, name="standard"),
        model.node("RandomNormalLike", like, name="twin"),
        model.node("RandomNormalLike", like, seed=1.5, name="seeded"),
    )
    return model


def assert_uncorrelated(rows):
    correlations = np.corrcoef([row.ravel() for row in rows])
    assert np.abs(correlations - np.eye(len(rows))).max() < LIMIT


def test_distributions(device):
    drawn = device.run(draws())
    for unit in (drawn["unit"], (drawn["uniform"] + 1) / 4):
        assert unit.min() >= 0 and unit.max() < 1
        assert np.abs(np.sort(unit, None) - np.arange(DRAWS) / DRAWS).max() < LIMIT / 2
    for standard in (drawn["standard"], (drawn["normal"] - 5) / 2):
        for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
            assert abs(np.mean(standard**power) - mean) < LIMIT * np.sqrt(variance)
    assert_uncorrelated([np.roll(x, shift) for x in drawn.values() for shift in (0, 1, 4)])


def test_devices_draw_the_same_numbers(cpu, gpu):
    assert_close(gpu.run(draws(), "--seed=7"), cpu.run(draws(), "--seed=7"))


def test_seeds(cpu):
    first, again, other = (cpu.run(draws(), f"--seed={seed}") for seed in (1, 1, 2**64 - 1))
    assert_close(again, first, 0, 0)
    assert_close(other.pop("seeded"), first["seeded"], 0, 0)
    assert_uncorrelated([*first.values(), *other.values()])


def test_a_nodes_own_seed_counts(cpu):
    def drawn(seed):
        model = Model()
        y = model.output(model.node("RandomUniform", shape=[DRAWS], seed=seed))
        return cpu.run(model)[y]

    assert_uncorrelated([drawn(0.0), drawn(0.5)])


def test_uniform_stays_below_one_in_every_type(device):
    model = Model(22)
    for dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE):
        model.output(model.node("RandomUniform", shape=[DRAWS], dtype=dtype))
    drawn = list(device.run(model).values())
    assert [x.dtype for x in drawn] == [np.float16, BFLOAT16, np.float64]
    for x in drawn:
        assert 0.99 < float(x.max()) < 1
        assert abs(x.astype(np.float64).mean() - 0.5) < LIMIT


def test_noise_fuses_and_needs_only_the_shape_of_its_input(cpu):
    model = Model()
    x = model.input(whole_numbers((8, 8)))
    noise = model.node("RandomNormalLike", model.node("MatMul", x, x), name="noise")
    model.output(model.node("Add", x, noise, name="sum"))
    # The first launch raises the count of runs.
    assert [launch["nodes"] for launch in cpu.inspect(model)] == [["noise"], ["noise", "sum"]]


def test_draws_in_several_segments(cpu, gpu):
    model = Model()
    early = model.node("RandomUniform", shape=[6])
    shaped = model.node("Reshape", early, model.node("Abs", model.input([2, -3])))
    y = model.output(model.node("Sub", shaped, model.node("RandomUniformLike", shaped)))
    expected = cpu.run(model)
    assert expected[y].all()
    assert_l2(gpu.run(model), expected, 1e-6)
