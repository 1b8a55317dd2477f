"""y[mask] = f(x[mask]): the count stays on the device where f takes each row by itself."""

import numpy as np
import pytest
from command_line import waits_in
from harness import Model, assert_close, oracle, serialized
from many_shapes import assert_right_in_a_row, varying
from onnx.numpy_helper import from_array
from run_in_a_row import run_in_a_row

WIDTH = 4
END = np.iinfo(np.int64).max
ONE = np.float32(1)
TABLE = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)


class Masked(Model):
    """Nodes are methods, and each idiom is spelled as PyTorch exports it."""

    def __init__(self, opset: int = 18):
        super().__init__(opset)
        self.x = varying(self, "n", WIDTH)
        self.picks = varying(self, "n", 1, dtype=np.int64)  # in range only under the mask
        self.mask = varying(self, "n", dtype=np.bool_)
        self.rows = self.select(self.x)

    def __getattr__(self, operator):
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def tuples(self, mask=None):
        return self.Transpose(self.NonZero(mask or self.mask), perm=[1, 0])

    def select(self, x, mask=None):
        return self.GatherND(x, self.tuples(mask))

    def count(self):
        return self.Gather(self.Shape(self.rows), 0)

    def expand(self, x, shape):
        ones = self.ConstantOfShape(self.Shape(shape), value=from_array(np.ones(1, np.int64)))
        return self.Expand(x, self.Where(self.Equal(shape, self.Mul(ones, -1)), ones, shape))

    def put_column(self, rows, column, values, shift=None):
        """rows[:, column] = values, or with a `shift`, rows[arange(count) + shift, column]."""
        numbers = self.Reshape(self.Range(0, self.count(), 1), [-1, 1])
        numbers = self.Add(numbers, shift) if shift else numbers
        shape = self.Shape(self.Add(numbers, [column]))
        members = [self.Unsqueeze(self.expand(x, shape), [-1]) for x in (numbers, [column])]
        whole = self.Concat(shape, self.Slice(self.Shape(rows), [2], [END], [0]), axis=0)
        return self.ScatterND(rows, self.Concat(*members, axis=-1), self.Reshape(values, whole))

    def column(self, rows, at):
        return self.Gather(rows, at, axis=1)

    def assign(self, values, **attributes):
        self.output(self.ScatterND(self.x, self.tuples(), values, **attributes))
        return self

    def feed(self, mask):
        numbers = np.random.default_rng(len(mask))
        mask = np.array(mask, bool)
        x = numbers.normal(size=(len(mask), WIDTH)).astype(np.float32)
        picks = np.where(mask, numbers.integers(-3, 3, len(mask)), 1000)[:, None]
        return {self.x: x, self.picks: picks, self.mask: mask}


def spline(m):
    """Each row finds its bin among knots of its own, as in a neural spline flow."""
    bins = m.Cast(m.Gather(m.Shape(m.rows), 1), to=1)
    knots = m.Pad(m.CumSum(m.Div(m.Softmax(m.rows), bins), -1), [0, 1, 0, 0])
    knots = m.put_column(knots, 0, m.ConstantOfShape(m.Shape(m.column(knots, 0))))
    knots = m.put_column(knots, WIDTH, m.Add(m.column(knots, -1), ONE))
    place = m.Sigmoid(m.Slice(m.rows, [0], [1], [1]))
    found = m.Sub(m.ReduceSum(m.Cast(m.GreaterOrEqual(place, knots), to=7), [1]), 1)
    return m.Mul(m.rows, m.GatherElements(m.Softplus(m.rows), found, axis=-1))


def flattened_and_cut(m):
    first = m.Slice(m.Reshape(m.column(m.rows, 0), [-1]), [0], m.Unsqueeze(m.count(), [0]), [0])
    return m.Mul(m.rows, m.Unsqueeze(first, [1]))


def rows_last(m):
    columns = m.Unsqueeze(m.Transpose(m.rows), [0, -1])
    centred = m.Sub(columns, m.ReduceMean(columns, [1], keepdims=0))
    return m.Transpose(m.Squeeze(m.Gather(centred, 0), [2]), perm=[1, 0])


def by_their_numbers(m):
    numbers = m.Squeeze(m.NonZero(m.mask), [0])
    return m.Add(m.Gather(m.x, numbers), m.Compress(m.x, m.mask, axis=0))


def with_another_mask(m):
    others = m.select(m.x, m.Slice(m.mask, [-1], [-END], [0], [-1]))
    return m.Add(m.rows, others)


STAYING = {
    "spline": spline,
    "flattened_and_cut": flattened_and_cut,
    "rows_last": rows_last,
    "by_their_numbers": by_their_numbers,
    "picks": lambda m: m.Mul(m.rows, m.GatherElements(m.rows, m.select(m.picks), axis=1)),
    "table": lambda m: m.Gather(TABLE, m.Squeeze(m.select(m.picks), [1])),
    "table_by_tuples": lambda m: m.GatherND(TABLE, m.select(m.picks)),
    "halves": lambda m: m.Concat(*m.Split(m.rows, [1, 3], axis=1, outputs=2)[::-1], axis=1),
    "reshaped": lambda m: m.Reshape(m.LogSoftmax(m.Reshape(m.rows, [-1, 2, 2])), [-1, WIDTH]),
    "largest": lambda m: m.Add(m.rows, m.Cast(m.ArgMax(m.rows, axis=1), to=1)),
    "count_as_a_number": lambda m: m.Div(m.rows, m.Cast(m.count(), to=1)),
    "rows_from_the_end": lambda m: m.put_column(m.rows, 1, m.column(m.rows, 2), m.Neg(m.count())),
}

WAITING = {
    "sum": lambda m: m.Add(m.rows, m.ReduceSum(m.rows, [0])),
    "sum_of_all": lambda m: m.Add(m.rows, m.ReduceSum(m.rows)),
    "softmax": lambda m: m.Softmax(m.rows, axis=0),
    "running_total": lambda m: m.CumSum(m.rows, 0, reverse=1),
    "flipped": lambda m: m.Slice(m.rows, [-1], [-END], [0], [-1]),
    "shifted": lambda m: m.Slice(m.Pad(m.rows, [0, 0, 1, 0]), [1], [END], [0]),
    "doubled": lambda m: m.Slice(m.Concat(m.rows, m.Neg(m.rows), axis=0), [1], [END], [0], [2]),
    "mixed_up": lambda m: m.Transpose(m.Reshape(m.rows, [WIDTH, -1])),
    "merged": lambda m: m.Reshape(m.CumSum(m.Reshape(m.rows, [-1]), 0, reverse=1), [-1, WIDTH]),
    "pairs": lambda m: m.ReduceSum(
        m.Mul(m.Unsqueeze(m.rows, [0]), m.Unsqueeze(m.rows, [1])), [1], keepdims=0
    ),
    "counting_down": lambda m: m.Gather(m.x, m.Range(m.Sub(m.count(), 1), -1, -1)),
    "gathered_among_rows": lambda m: m.Gather(m.rows, m.Sub(-1, m.Range(0, m.count(), 1))),
    "product": lambda m: m.MatMul(m.rows, np.eye(WIDTH, dtype=np.float32)[::-1]),
    "with_another_mask": with_another_mask,
}

# With as many rows as columns too, and with one.
MASKS = [[0] * 5, [1] * 5, [0, 1, 1, 0, 1], [0, 0, 0, 1, 0], [1, 0, 0, 1], [1], [0]]


def assert_as_onnx_runtime(model, waits, cpu):
    feeds, data = [model.feed(mask) for mask in MASKS], serialized(model)
    for feed, actual in zip(feeds, run_in_a_row(data, feeds, {"device": "cpu"}), strict=True):
        assert isinstance(actual, dict), actual
        for name, expected in oracle(data, feed).items():
            assert_close(actual[name], expected, what=f"under {feed[model.mask]}")
    assert bool(waits_in(cpu, data, feeds[2])) == waits


@pytest.mark.parametrize("name", [*STAYING, *WAITING])
def test_only_work_across_rows_waits(cpu, name):
    model = Masked()
    model.assign((STAYING | WAITING)[name](model))
    assert_as_onnx_runtime(model, name in WAITING, cpu)


@pytest.mark.parametrize("seed", range(20))
def test_a_wait_may_come_anywhere_in_a_chain(cpu, seed):
    """The count and the first rows are live across it."""
    model, numbers = Masked(), np.random.default_rng(seed)
    first, count = model.rows, model.count()
    model.count = lambda: count
    names = [numbers.choice(list(kind)) for kind in (STAYING, STAYING, STAYING | WAITING, STAYING)]
    for name in names:
        model.rows = model.Add((STAYING | WAITING)[name](model), model.Tanh(model.rows))
    model.assign(model.Add(model.rows, first))
    assert_as_onnx_runtime(model, names[2] in WAITING, cpu)


def test_an_old_softmax_takes_in_the_later_axes(cpu):
    model = Masked(opset=11)
    model.assign(model.Transpose(model.Softmax(model.Transpose(model.rows), axis=0)))
    assert_as_onnx_runtime(model, True, cpu)


def test_a_scatter_with_a_reduction_waits(cpu):
    model = Masked()
    assert_as_onnx_runtime(model.assign(model.rows, reduction="add"), True, cpu)


def test_rows_that_are_also_an_output_are_waited_for(cpu):
    model = Masked()
    model.output(model.assign(model.Neg(model.rows)).rows)
    assert_as_onnx_runtime(model, True, cpu)


def test_spare_rows_are_not_worth_much_memory(cpu):
    model = Masked()
    wide = model.Mul(model.Unsqueeze(model.rows, [2]), np.ones(1 << 16, np.float32))
    model.assign(model.ReduceMax(wide, [2], keepdims=0))
    assert waits_in(cpu, model, model.feed([0, 0, 0, 1, 0]))


@pytest.mark.parametrize("shift", [1, -4])
def test_an_index_among_spare_rows_is_out_of_range(cpu, shift):
    model = Masked()
    values = model.column(model.rows, 0)
    model.assign(model.put_column(model.rows, 1, values, model.constant(shift)))
    assert "out of range" in cpu.refusal(model, inputs=model.feed([0, 1, 1, 0, 1]))


def test_a_bad_index_in_a_true_row_is_out_of_range(cpu):
    model = Masked()
    feed = model.feed([0, 1, 1, 0, 1]) | {model.mask: np.ones(5, bool)}
    model.assign(STAYING["table"](model))
    assert "index 1000 is out of range for an axis of size 3" in cpu.refusal(model, inputs=feed)


def test_one_plan_serves_every_mask_in_a_bucket(gpu):
    model = Masked()
    model.assign(model.Add(spline(model), STAYING["table"](model)))
    masks = [[0, 1, 1, 0, 1], [0] * 6, [1] * 8, [0, 0, 0, 1, 0, 0, 0], [1, 1, 0, 1, 1]]
    plans = assert_right_in_a_row(gpu, model, [model.feed(mask) for mask in masks])
    assert len(plans.domains) == 2 and not plans.pins and not plans.guards
