"""Seeded random graphs that run at any batch, height and width, and shapes to run them at."""

import math
import random
from dataclasses import dataclass

import numpy as np
from harness import Arrays, Model
from onnx import TensorProto
from random_graph import resized

# Empty, broadcast, primes, multiples of each vector width, and both sides of each bucket's edge.
SIDES = [0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 10, 13, 14, 16, 16, 17, 19, 20]
BATCHES = [0, 1, 1, 1, 2, 2, 3]
MOST_ELEMENTS = 60000
END = 1 << 30


@dataclass(frozen=True, eq=False)
class Dynamic:
    """An axis's size, of which only a bound is known. It equals itself alone."""

    most: int


def most(size: int | Dynamic) -> int:
    return size if isinstance(size, int) else size.most


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int | Dynamic, ...]

    @property
    def rank(self):
        return len(self.shape)

    def is_fixed(self, axis):
        return isinstance(self.shape[axis], int)


class DynamicGraph:
    """A step extends a value, or returns None if it does not suit the value.

    Steps read sizes with Shape, as exporters do, and keep values near 1.
    """

    def __init__(self, seed: int, steps: int):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.model, self.channels = Model(), self.rng.choice([3, 8, 16])
        shape = (Dynamic(max(BATCHES)), self.channels, Dynamic(max(SIDES)), Dynamic(max(SIDES)))
        declared = [size if isinstance(size, int) else None for size in shape]
        self.values = [Value(self.model.input(self.noise(()), "x", declared), shape)]
        # Whether this broadcasts along an axis differs from run to run.
        other = self.model.input(self.noise(()), "other", [None] * 4)
        self.values.append(self.node(shape, "Add", self.values[0], other))
        self.grow(steps)

    def grow(self, steps):
        menu = [self.unary, self.binary, self.transpose, self.merge, self.tokens, self.slice]
        menu += [self.pad, self.concat, self.reverse, self.positions, self.triangle, self.compress]
        menu += [self.centre, self.softmax, self.scan, self.project, self.gram, self.attend]
        menu += [self.convolve, self.convolve, self.pool, self.resize, self.instance_norm]
        while len(self.values) < steps + 2:
            operand = self.rng.choice([self.values[-1], self.rng.choice(self.values)])
            before = len(self.model.nodes)
            result = self.rng.choice(menu)(operand)
            if result and math.prod(map(most, result.shape)) <= MOST_ELEMENTS:
                self.values.append(result)
            else:
                del self.model.nodes[before:]
        used = {name for node in self.model.nodes for name in node.input}
        self.model.output(*[value.name for value in self.values if value.name not in used])

    def feeds(self, count: int) -> list[Arrays]:
        """Two sizes are often equal, and the last few feeds return to earlier shapes."""
        shapes = []
        for _ in range(count - count // 4):
            batch, height = self.rng.choice(BATCHES), self.rng.choice(SIDES)
            width = self.rng.choice([height, *self.rng.sample(SIDES, 3)])
            shape = (batch, self.channels, height, width)
            shapes.append((shape, [self.rng.choice([1, size]) for size in shape]))
        shapes += self.rng.choices(shapes, k=count // 4)
        return [{"x": self.noise(x), "other": self.noise(other)} for x, other in shapes]

    # ---- Ingredients ----

    def noise(self, shape, terms=1):
        return np.asarray(self.numbers.uniform(-1, 1, shape) * (3 / terms) ** 0.5, np.float32)

    def node(self, shape, operator, *inputs, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        return Value(self.model.node(operator, *names, **attributes), tuple(shape))

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def sizes(self, x, start, end):
        return self.model.node("Shape", x.name, start=start, end=end)

    def size(self, x, axis):
        return self.model.node("Squeeze", self.sizes(x, axis, axis + 1))

    def floats(self, integers):
        return self.model.node("Cast", integers, to=TensorProto.FLOAT)

    def per_term(self, sums, x, axis):
        """Scales sums along an axis of `x` by a number that follows from its size."""
        terms = self.floats(self.model.node("Add", self.size(x, axis), np.int64(1)))
        return self.node(sums.shape, "Div", sums, self.model.node("Sqrt", terms))

    def swapped(self, x):
        return self.permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def permuted(self, x, order):
        return self.node([x.shape[axis] for axis in order], "Transpose", x, perm=order)

    def merged(self, x, axis):
        size = self.model.node("ReduceProd", self.sizes(x, axis, axis + 2))
        pieces = self.sizes(x, 0, axis), size, self.sizes(x, axis + 2, x.rank)
        pair = x.shape[axis : axis + 2]
        both = math.prod(map(most, pair))
        both = both if all(isinstance(size, int) for size in pair) else Dynamic(both)
        shape = (*x.shape[:axis], both, *x.shape[axis + 2 :])
        return self.node(
            shape, "Reshape", x, self.model.node("Concat", *pieces, axis=0), allowzero=1
        )

    # ---- Maps ----

    def unary(self, x):
        return self.node(x.shape, self.rng.choice(["Relu", "Tanh", "Sigmoid", "Sin"]), x)

    def binary(self, x):
        other = self.rng.choice([value for value in self.values if value.shape == x.shape])
        return self.node(x.shape, self.rng.choice(["Add", "Max", "Min"]), x, self.unary(other))

    def positions(self, x):
        axis = self.axis(x)
        counted = self.model.node("Range", np.int64(0), self.size(x, axis), np.int64(1))
        column = self.model.node("Reshape", counted, [-1] + [1] * (x.rank - 1 - axis))
        return self.node(x.shape, "Add", x, self.model.node("Cos", self.floats(column)))

    def triangle(self, x):
        return self.node(x.shape, "Trilu", x, upper=self.rng.randint(0, 1))

    # ---- Views and copies ----

    def transpose(self, x):
        return self.permuted(x, self.rng.sample(range(x.rank), x.rank))

    def merge(self, x):
        return self.merged(x, self.rng.randrange(x.rank - 1)) if x.rank > 2 else None

    def tokens(self, x):
        return self.swapped(self.merged(x, 2)) if x.rank == 4 else None

    def slice(self, x):
        axis = self.axis(x)
        start, end, step = self.rng.choice([(1, END, 1), (0, -1, 1), (0, END, 2), (-8, END, 1)])
        shape = resized(x.shape, axis, Dynamic(most(x.shape[axis])))
        return self.node(shape, "Slice", x, [start], [end], [axis], [step])

    def reverse(self, x):
        return self.node(x.shape, "Slice", x, [-1], [-END], [self.axis(x)], [-1])

    def pad(self, x):
        """Up to a multiple, as before attention in windows."""
        axis, multiple = self.axis(x), self.rng.choice([2, 4, 7])
        negated = self.model.node("Neg", self.sizes(x, axis, axis + 1))
        pads = self.model.node("Concat", [1], self.model.node("Mod", negated, [multiple]), axis=0)
        shape = resized(x.shape, axis, Dynamic(most(x.shape[axis]) + multiple))
        return self.node(shape, "Pad", x, pads, np.float32(self.rng.randint(0, 1)), [axis])

    def concat(self, x):
        axis = self.axis(x)
        fitting = [
            value
            for value in self.values
            if value.rank == x.rank and resized(value.shape, axis, x.shape[axis]) == x.shape
        ]
        other = self.unary(self.rng.choice(fitting))
        size = most(x.shape[axis]) + most(other.shape[axis])
        size = size if x.is_fixed(axis) and other.is_fixed(axis) else Dynamic(size)
        return self.node(resized(x.shape, axis, size), "Concat", x, other, axis=axis)

    def compress(self, x):
        """Its size depends on an input's data. A test of computed floats could go either way."""
        first = self.values[0]
        shared = [axis for axis in range(x.rank) if x.shape[axis] in first.shape[2:]]
        if not shared:
            return None
        axis = self.rng.choice(shared)
        rest = [other for other in range(4) if first.shape[other] != x.shape[axis]]
        line = self.model.node("Slice", first.name, [0] * 3, [1] * 3, rest)
        line = self.model.node("ReduceSum", line, rest, keepdims=0)
        kept = self.model.node("Greater", line, np.float32(-0.5))
        shape = resized(x.shape, axis, Dynamic(most(x.shape[axis])))
        return self.node(shape, "Compress", x, kept, axis=axis)

    # ---- Reductions ----

    def centre(self, x):
        return self.node(x.shape, "Sub", x, self.model.node("ReduceMean", x.name, [self.axis(x)]))

    def softmax(self, x):
        return self.node(x.shape, "Softmax", x, axis=self.axis(x))

    def scan(self, x):
        axis = self.axis(x)
        sums = self.node(x.shape, "CumSum", x, np.int64(axis), reverse=self.rng.randint(0, 1))
        return self.node(x.shape, "Tanh", self.per_term(sums, x, axis))

    def instance_norm(self, x):
        if x.rank < 3 or not x.is_fixed(1):
            return None
        scale, shift = self.noise((2, x.shape[1]))
        return self.node(x.shape, "InstanceNormalization", x, scale, shift, epsilon=1.0)

    # ---- Matrix work ----

    def project(self, x):
        if not x.is_fixed(-1):
            return None
        depth, width = x.shape[-1], self.rng.choice([1, 5, 8, 16])
        product = self.node((*x.shape[:-1], width), "MatMul", x, self.noise((depth, width), depth))
        return self.node(product.shape, "Add", product, self.noise((width,)))

    def gram(self, x):
        shape = (*x.shape[:-1], x.shape[-2])
        sums = self.node(shape, "MatMul", x, self.swapped(self.unary(x)))
        return self.node(shape, "Tanh", self.per_term(sums, x, x.rank - 1))

    def attend(self, x):
        if not x.is_fixed(-1):
            x = self.permuted(x, sorted(range(x.rank), key=x.is_fixed))
        scores = (*x.shape[:-1], x.shape[-2])
        if not x.is_fixed(-1) or math.prod(map(most, scores)) > 10 * MOST_ELEMENTS:
            return None
        keys = self.swapped(self.unary(x))
        scaled = self.node(scores, "Mul", self.node(scores, "MatMul", x, keys), np.float32(0.25))
        return self.node(x.shape, "MatMul", self.node(scores, "Softmax", scaled), x)

    def window(self, x):
        """The attributes of a window over `x` that fits any size but 0, and its result's sizes."""
        side, stride = self.rng.choice([1, 3, 3]), self.rng.choice([1, 1, 2])
        axes = x.rank - 2
        sizes = [size if stride == 1 else Dynamic(most(size)) for size in x.shape[2:]]
        lists = {"kernel_shape": [side], "strides": [stride], "pads": [side // 2] * 2}
        return {name: values * axes for name, values in lists.items()}, sizes

    def convolve(self, x):
        if x.rank < 3 or not x.is_fixed(1):
            return None
        attributes, sizes = self.window(x)
        groups = self.rng.choice([1, 1, x.shape[1]])
        outputs = groups if groups > 1 else self.rng.choice([3, 8, 16])
        taps = (x.shape[1] // groups, *attributes["kernel_shape"])
        weights, bias = self.noise((outputs, *taps), math.prod(taps)), self.noise((outputs,), 4)
        shape = (x.shape[0], outputs, *sizes)
        return self.node(shape, "Conv", x, weights, bias, group=groups, **attributes)

    def pool(self, x):
        if x.rank < 3:
            return None
        attributes, sizes = self.window(x)
        operator = self.rng.choice(["MaxPool", "AveragePool"])
        return self.node((*x.shape[:2], *sizes), operator, x, **attributes)

    def resize(self, x):
        if x.rank != 4:
            return None
        shape = (*x.shape[:2], *[Dynamic(2 * most(size)) for size in x.shape[2:]])
        scales, mode = np.float32([1, 1, 2, 2]), self.rng.choice(["nearest", "linear"])
        return self.node(shape, "Resize", x, None, scales, mode=mode)
