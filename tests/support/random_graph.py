"""Seeded random graphs, whose values stay near 1 and vary smoothly with their inputs."""

import math
import random
from dataclasses import dataclass

import numpy as np
from harness import Model
from onnx import helper

MOST_ELEMENTS = 6000


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]

    @property
    def rank(self):
        return len(self.shape)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class RandomGraph:
    """Grows in `model`. A step extends a value, or returns None if it does not suit the value."""

    def __init__(self, model: Model, dtype, seed: int):
        self.model, self.dtype = model, np.dtype(dtype)
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.is_float = self.dtype.kind == "f"
        self.values: list[Value] = []

    def grow(self, steps: int) -> None:
        rng = self.rng
        menu = [self.unary, self.binary, self.binary, self.select, self.cast, self.transpose]
        menu += [self.reshape, self.slice, self.split, self.expand, self.pad, self.gather]
        menu += [self.concat, self.concat, self.growing_concat, self.reduce]
        # ONNX Runtime has these for few types.
        if self.dtype != np.uint8:
            menu += [self.matmul, self.matmul]
        if self.is_float:
            menu += [self.normalize, self.spread]
        if self.dtype in (np.float16, np.float32):
            menu += [self.convolve, self.convolve, self.convolve, self.pool, self.pool, self.resize]
            menu += [self.group_norm]

        image = (rng.randint(1, 2), rng.choice([3, 8, 16]), rng.randint(3, 9), rng.randint(3, 9))
        other = tuple(rng.choice([1, 2, 5, 8, 12]) for _ in range(rng.randint(1, 3)))
        self.values = [self.input(other), self.input(image)]
        while len(self.values) < steps + 2:
            small = [value for value in self.values if math.prod(value.shape) <= MOST_ELEMENTS]
            operand = rng.choice([small[-1], small[-1], rng.choice(small)])
            if result := rng.choice(menu)(operand):
                self.values.append(result)

        used = {name for node in self.model.nodes for name in node.input}
        for value in self.values[2:]:
            if value.name not in used or rng.random() < 0.1:
                self.model.output(value.name)

    # ---- Ingredients ----

    def noise(self, shape, terms=1):
        if self.is_float:
            return np.asarray(self.numbers.uniform(-1, 1, shape) * (3 / terms) ** 0.5, self.dtype)
        return np.asarray(
            self.numbers.integers(-3 if self.dtype.kind == "i" else 0, 4, shape), self.dtype
        )

    def scalar(self, number):
        return np.array(number, self.dtype)

    def input(self, shape):
        return Value(self.model.input(self.noise(shape)), tuple(shape))

    def node(self, shape, operator, *inputs, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        return Value(self.model.node(operator, *names, **attributes), tuple(shape))

    def partner(self, shape, terms=1):
        """An earlier value of this shape, an input or a constant."""
        earlier = [value for value in self.values if value.shape == tuple(shape)]
        if earlier and terms == 1 and self.rng.random() < 0.7:
            return self.rng.choice(earlier)
        source = self.rng.choice([self.model.input, self.model.constant])
        return Value(source(self.noise(shape, terms)), tuple(shape))

    def broadcastable(self, shape):
        if self.rng.random() < 0.5:
            return shape
        return [self.rng.choice([1, size]) for size in shape][self.rng.randint(0, len(shape)) :]

    def tamed(self, x):
        """Keeps products from growing without bound."""
        if self.is_float:
            return self.node(x.shape, "Clip", x, self.scalar(-3), self.scalar(3))
        return self.node(x.shape, "Mod", x, self.scalar(7))

    def axis(self, x):
        return self.rng.randrange(x.rank)

    # ---- Maps ----

    def unary(self, x):
        operators = ["Abs"] + ["Neg"] * (self.dtype.kind != "u")
        operators += ["Relu", "Tanh", "Sigmoid", "Sin"] * self.is_float
        return self.node(x.shape, self.rng.choice(operators), x)

    def binary(self, x):
        operator = self.rng.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"])
        operands = self.rng.sample([x, self.partner(self.broadcastable(x.shape))], 2)
        result = self.node(x.shape, operator, *operands)
        return self.tamed(result) if operator == "Mul" else result

    def select(self, x):
        # A comparison of computed floats could go either way.
        tested = self.model.input(self.noise(self.broadcastable(x.shape)).astype(np.float32))
        condition = self.model.node("Greater", tested, np.float32(0.5))
        return self.node(x.shape, "Where", condition, x, self.partner(self.broadcastable(x.shape)))

    def cast(self, x):
        other = np.dtype(self.rng.choice([np.float32, np.float64] if self.is_float else [np.int64]))
        if other.itemsize < self.dtype.itemsize:
            return None
        wide = self.node(x.shape, "Cast", x, to=helper.np_dtype_to_tensor_dtype(other))
        moved = self.node(x.shape, "Add", wide, np.array(1, other))
        return self.node(x.shape, "Cast", moved, to=helper.np_dtype_to_tensor_dtype(self.dtype))

    # ---- Views and copies ----

    def transpose(self, x):
        order = self.rng.sample(range(x.rank), x.rank)
        return self.node([x.shape[axis] for axis in order], "Transpose", x, perm=order)

    def reshape(self, x):
        axis, shape = self.axis(x), []
        if self.rng.random() < 0.5:
            kept, rest = x.shape[:axis], math.prod(x.shape[axis:])
        else:
            kept, rest = (), math.prod(x.shape)
        for _ in range(self.rng.randint(0, max(0, 4 - len(kept)))):
            shape.append(self.rng.choice([n for n in range(1, 17) if rest % n == 0]))
            rest //= shape[-1]
        shape = [*kept, *shape, rest]
        return self.node(shape, "Reshape", x, shape)

    def slice(self, x):
        axis, step = self.axis(x), self.rng.choice([1, 1, 1, 2, 3, -1, -2])
        size = x.shape[axis]
        low, high = self.rng.randint(0, size // 3), size - self.rng.randint(0, size // 3)
        start, end = (low, high) if step > 0 else (high - 1, low - 1 - size)
        shape = resized(x.shape, axis, len(range(size)[start:end:step]))
        return self.node(shape, "Slice", x, [start], [end], [axis], [step])

    def split(self, x):
        axis = self.axis(x)
        if x.shape[axis] < 2:
            return None
        first = self.rng.randrange(1, x.shape[axis])
        sizes = [first, x.shape[axis] - first]
        names = self.model.node("Split", x.name, sizes, axis=axis, outputs=2)
        self.values.append(Value(names[0], resized(x.shape, axis, sizes[0])))
        return Value(names[1], resized(x.shape, axis, sizes[1]))

    def expand(self, x):
        if 1 in x.shape:
            shape = resized(x.shape, x.shape.index(1), self.rng.randint(2, 4))
            return self.node(shape, "Expand", x, list(shape))
        axis = self.axis(x)
        repeats = list(resized((1,) * x.rank, axis, 2))
        return self.node(resized(x.shape, axis, 2 * x.shape[axis]), "Tile", x, repeats)

    def pad(self, x):
        mode = self.rng.choice(["constant", "constant", "edge", "reflect"])
        limits = [min(2, size - 1) if mode == "reflect" else 2 for size in x.shape]
        chosen = self.rng.sample(range(x.rank), min(2, x.rank))
        pads = [self.rng.randint(0, limits[i]) * (i in chosen) for i in [*range(x.rank)] * 2]
        shape = [size + pads[i] + pads[x.rank + i] for i, size in enumerate(x.shape)]
        fill = [self.scalar(self.rng.choice([0, 0, 2]))] if mode == "constant" else []
        return self.node(shape, "Pad", x, pads, *fill, mode=mode)

    def gather(self, x):
        axis = self.axis(x)
        size, source = x.shape[axis], self.rng.choice([self.model.input, self.model.constant])
        if self.rng.random() < 0.3:
            shape = resized(x.shape, axis, self.rng.randint(1, 5))
            indices = source(self.numbers.integers(-size, size, shape))
            return self.node(shape, "GatherElements", x, indices, axis=axis)
        picked = self.rng.choice([(4,), (size,), (2, 3) if x.rank < 5 else (1,)])
        indices = self.numbers.integers(-size, size, picked).astype(self.rng.choice(["i4", "i8"]))
        shape = (*x.shape[:axis], *picked, *x.shape[axis + 1 :])
        return self.node(shape, "Gather", x, source(indices), axis=axis)

    def joined(self, pieces, axis):
        shape = resized(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
        return self.node(shape, "Concat", *pieces, axis=axis)

    def concat(self, x):
        """Its pieces may repeat, and may be earlier concats or pieces of them."""
        axis = self.rng.choice([self.axis(x), min(1, x.rank - 1)])
        fitting = [
            value
            for value in self.values
            if value.rank == x.rank and resized(value.shape, axis, x.shape[axis]) == x.shape
        ]
        fresh = resized(x.shape, axis, self.rng.choice([1, 3, 8]))
        makers = [
            lambda: self.rng.choice(fitting),
            lambda: self.unary(self.rng.choice(fitting)),
            lambda: self.partner(fresh),
        ]
        pieces = [x] + [self.rng.choice(makers)() for _ in range(self.rng.randint(1, 2))]
        return self.joined(self.rng.sample(pieces, len(pieces)), axis)

    def growing_concat(self, x):
        """As in a dense block, each concat is a prefix of the next and feeds its last piece."""
        axis, pieces, whole = min(1, x.rank - 1), [x], x
        for _ in range(self.rng.randint(2, 3)):
            if x.rank == 4 and self.dtype in (np.float16, np.float32):
                width, inputs = self.rng.choice([8, 8, 5]), whole.shape[1]
                weights = self.noise((width, inputs, 3, 3), 9 * inputs)
                piece = self.node(resized(x.shape, 1, width), "Conv", whole, weights, pads=[1] * 4)
            else:
                width = min(whole.shape[axis], self.rng.choice([3, 8]))
                shape = resized(x.shape, axis, width)
                piece = self.node(shape, "Slice", whole, [-width], [1 << 30], [axis])
            pieces.append(self.unary(piece))
            whole = self.joined(pieces, axis)
        return whole

    def resize(self, x):
        if x.rank != 4:
            return None
        shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        scales, mode = np.array([1, 1, 2, 2], np.float32), self.rng.choice(["nearest", "linear"])
        return self.node(shape, "Resize", x, None, scales, mode=mode)

    # ---- Reductions ----

    def reduce(self, x):
        axes = sorted(self.rng.sample(range(x.rank), self.rng.randint(1, min(2, x.rank))))
        keep = len(axes) == x.rank or self.rng.random() < 0.6
        operators = ["ReduceMax", "ReduceMin"] + ["ReduceSum"] * (self.dtype.kind == "i")
        operator = self.rng.choice(operators + ["ReduceMean"] * 3 * self.is_float)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
        reduced = self.node(shape, operator, x, axes, keepdims=int(keep))
        if keep and self.rng.random() < 0.5:
            self.values.append(reduced)
            return self.node(x.shape, "Sub", x, reduced)
        return reduced

    def normalize(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            return self.node(x.shape, "Softmax", x, axis=axis)
        # A large epsilon keeps a row of equal values from magnifying their rounding.
        centred = self.node(x.shape, "Sub", x, self.model.node("ReduceMean", x.name, [axis]))
        squares = self.model.node("Mul", centred.name, centred.name)
        spread = self.model.node(
            "Add", self.model.node("ReduceMean", squares, [axis]), self.scalar(1)
        )
        return self.node(x.shape, "Div", centred, self.model.node("Sqrt", spread))

    def spread(self, x):
        """Statistics of two tensors' rows, which later steps may use beside the rows."""
        axis, kept = self.axis(x), []
        for rows in (x, self.partner(x.shape)):
            operator = self.rng.choice(["ReduceMax", "ReduceMean"])
            kept.append(self.node(resized(x.shape, axis, 1), operator, rows, [axis]))
        self.values += [*kept, self.node(kept[0].shape, "Max", *kept)]
        return self.node(x.shape, "Sub", self.partner(x.shape), self.rng.choice(self.values[-3:]))

    def group_norm(self, x):
        if x.rank < 3:
            return None
        groups = self.rng.choice([n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0])
        rows = self.model.node("Reshape", x.name, [0, groups, -1])
        y = self.model.node("InstanceNormalization", rows, *self.noise((2, groups)), epsilon=1.0)
        return self.binary(self.node(x.shape, "Reshape", y, x.shape))

    def window(self, x):
        """The attributes of a random window over `x`, and the size of its result."""
        kernel = [self.rng.randint(1, min(3, size)) for size in x.shape[2:]]
        strides = [self.rng.choice([1, 1, 2]) for _ in kernel]
        pads = [self.rng.randrange(side) for side in kernel * 2]
        size = [
            (x.shape[2 + i] + sum(pads[i :: len(kernel)]) - side) // strides[i] + 1
            for i, side in enumerate(kernel)
        ]
        return {"kernel_shape": kernel, "strides": strides, "pads": pads}, size

    def pool(self, x):
        if x.rank not in (3, 4, 5):
            return None
        operator = self.rng.choice(["MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool"])
        if operator == "GlobalAveragePool":
            return self.node((*x.shape[:2], *[1] * (x.rank - 2)), operator, x)
        attributes, size = self.window(x)
        if operator == "AveragePool":
            attributes["count_include_pad"] = self.rng.randint(0, 1)
        return self.node((*x.shape[:2], *size), operator, x, **attributes)

    # ---- Matrix work ----

    def matmul(self, x):
        if x.rank < 2:
            return None
        width, batch = self.rng.choice([1, 5, 8, 16]), self.rng.choice([(), x.shape[:-2]])
        *_, rows, depth = x.shape
        if self.rng.random() < 0.3:
            left = self.partner((*batch, width, rows), rows)
            product = self.node(resized(x.shape, x.rank - 2, width), "MatMul", left, x)
        else:
            right = self.partner((*batch, depth, width), depth)
            product = self.node((*x.shape[:-1], width), "MatMul", x, right)
        if self.rng.random() < 0.5:
            product = self.node(product.shape, "Add", product, self.noise(product.shape[-1:]))
        return product if self.is_float else self.tamed(product)

    def convolve(self, x):
        if x.rank not in (3, 4):
            return None
        attributes, size = self.window(x)
        groups = self.rng.choice([1, 1, 1, x.shape[1]])
        outputs = groups if groups > 1 else self.rng.choice([3, 8, 16])
        filter_shape = (x.shape[1] // groups, *attributes["kernel_shape"])
        weights = self.noise((outputs, *filter_shape), math.prod(filter_shape))
        shape, bias = (x.shape[0], outputs, *size), self.noise((outputs,), 4)
        y = self.node(shape, "Conv", x, weights, bias, group=groups, **attributes)
        if self.rng.random() < 0.3:
            scale, shift, mean = self.noise((3, outputs), 3)
            y = self.node(shape, "BatchNormalization", y, scale, shift, mean, 1 + scale**2)
        return y
