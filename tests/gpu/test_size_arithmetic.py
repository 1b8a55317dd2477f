"""Arithmetic on the values of Shape, which plans keep as formulas. Most results are shown as a size
of an empty output, so that no kernel has to run."""

import numpy as np
import onnx
import pytest
from harness import Model
from many_shapes import assert_right_in_a_row, feeds_at, varying

INT32, INT64, FLOAT = onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.FLOAT
END = np.iinfo(np.int64).max
OFFSET = 3 << 30  # in the middle of a bucket


class Sizes(Model):
    """Nodes are methods. `h` and `w` are int64 scalars that vary."""

    def __init__(self):
        super().__init__()
        self.x = varying(self, "h", "w", 3)
        self.shape = self.Shape(self.x)
        self.h, self.w = (self.Gather(self.shape, axis) for axis in range(2))

    def __getattr__(self, operator):
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def show(self, number):
        size = self.Add(self.Reshape(self.Cast(number, to=INT64), [1]), OFFSET)
        self.output(self.ConstantOfShape(self.Concat([0], size, axis=0)))

    def real(self, number):
        return self.Cast(number, to=FLOAT)

    def plans(self, device):
        feeds = feeds_at(
            self, h=[17, 18, 32, 23, 19, 24, 31, 17], w=[20, 29, 17, 23, 32, 24, 18, 31]
        )
        return assert_right_in_a_row(device, self, feeds)


def test_what_exporters_write_needs_no_guard(idle):
    m = Sizes()
    pads = m.Concat(m.Slice(m.shape, [0], [2]), [0, 0], axis=0)
    flipped = m.Transpose(m.Slice(m.Reshape(pads, [-1, 2]), [-1], [-END], [0], [-1]))
    for number in [
        m.ReduceProd(m.shape),
        m.Gather(m.Reshape(flipped, [-1]), 3),
        m.Gather(m.Pad(m.shape, [1, 1]), -3),
        m.Gather(m.Where(m.Equal(m.shape, -1), 1, m.shape), 1),
        m.Gather(m.Range(0, m.h, 1), -1),
        m.Mod(m.Sub(7, m.Mod(m.h, 7)), 7),
        m.Div(m.Sub(m.h, m.w), 3),
        m.Min(m.Max(m.h, m.w), END),
        m.Mul(m.Cast(m.h, to=INT32), np.int32(5)),
        m.Floor(m.Mul(m.real(m.h), np.float32(1.5))),
        m.Ceil(m.Div(m.real(m.w), np.float32(3))),
    ]:
        m.show(number)
    plans = m.plans(idle)
    assert not plans.pins and not plans.guards and len(plans.domains) == 2


def test_whole_numbers_stay_exact_through_floats(idle):
    """Adding the two would take a guard if they were not seen to be equal."""
    m = Sizes()
    doubled = m.Cast(m.Floor(m.Mul(m.real(m.shape), np.float32(2))), to=INT64)
    empty = [m.ConstantOfShape(m.Mul(x, [1, 1, 0])) for x in (doubled, m.Add(m.shape, m.shape))]
    m.output(m.Add(*empty))
    plans = m.plans(idle)
    assert not plans.pins and not plans.guards and len(plans.domains) == 2


def test_a_fixed_axis_ties_down_no_other(idle):
    m = Sizes()
    m.show(m.Gather(m.CumSum(m.Expand(m.Gather(m.shape, 2), [4]), 0), 3))
    assert not m.plans(idle).pins


def test_what_is_no_formula_is_pinned(idle):
    m = Sizes()
    m.show(m.ReduceSum(m.Range(0, m.h, 1)))
    assert m.plans(idle).pins


def test_padding_may_be_of_either_sign_or_none(gpu):
    m = Sizes()
    before, after = (m.Unsqueeze(m.Sub(m.Mod(size, 5), 2), [0]) for size in (m.h, m.w))
    m.output(m.Pad(m.x, m.Concat(before, [0, 0], after, [0, 0], axis=0)))
    plans = m.plans(gpu)
    assert not plans.pins and not plans.guards and len(plans.domains) == 2


def test_a_long_chain_does_not_recurse(idle):
    m = Sizes()
    number = m.Gather(m.Range(0, m.h, 1), -1)
    for _ in range(2000):
        number = m.Neg(m.Sub(m.w, number))
    m.show(m.Where(m.Less(m.h, m.w), number, 0))
    assert not m.plans(idle).pins


TYPES = [np.int64, np.int64, np.int32, np.int8, np.uint8, np.uint64]
TYPES += [np.float32, np.float32, np.float64, np.float16]


def random_number(m: Sizes, numbers: np.random.Generator, dtype, depth: int):
    def operand(of=dtype):
        return random_number(m, numbers, of, depth - 1)

    def cast(x):
        return m.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def pick(*choices):
        return choices[numbers.integers(len(choices))]

    def condition():
        of = pick(*TYPES)
        return m.node(pick("Less", "Equal", "GreaterOrEqual"), operand(of), operand(of))

    is_float = np.dtype(dtype).kind == "f"
    if depth <= 0:
        fixed = [-7, -1, 0, 2, 3, 24, 1000, *([0.5, -0.25, 0.3, 2.0**20] if is_float else [2**30])]
        return cast(pick(m.h, m.w, m.constant(pick(*fixed))))
    return pick(
        lambda: cast(operand(pick(*TYPES))),
        lambda: m.node(pick("Add", "Sub", "Mul"), operand(), operand()),
        lambda: m.node(pick("Div", "Min", "Max"), operand(), operand()),
        lambda: m.Mod(operand(), operand(), fmod=int(is_float or pick(0, 1))),
        lambda: m.node(pick("Abs", "Neg", *["Floor", "Ceil", "Sqrt"] * is_float), operand()),
        lambda: m.Where(
            m.node(pick("And", "Xor"), condition(), m.Not(condition())), operand(), operand()
        ),
        lambda: m.node(
            pick("ReduceSum", "ReduceProd", "ReduceMax"),
            m.Concat(*(m.Unsqueeze(operand(), [0]) for _ in range(3)), axis=0),
            keepdims=0,
        ),
    )()


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic_is_the_references(idle, seed):
    m, numbers = Sizes(), np.random.default_rng(seed)
    for dtype in numbers.choice(TYPES, 3):
        number = random_number(m, numbers, dtype, 3)
        scaled = m.Mul(
            m.Cast(number, to=onnx.TensorProto.DOUBLE),
            2.0**24 if np.dtype(dtype).kind == "f" else 1.0,
        )
        m.show(m.Mod(m.Cast(scaled, to=INT64), 1000003, fmod=1))
    assert not m.plans(idle).pins
