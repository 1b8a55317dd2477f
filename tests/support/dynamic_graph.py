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


def bucket(size: int) -> int:
    """Its top. The buckets are 0, 1, 2 to 4, 5 to 8 and so on."""
    return size if size < 2 else max(4, 1 << (size - 1).bit_length())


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

    def __init__(self, seed: int, channels=(3, 8, 16)):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.model, self.channels = Model(), self.rng.choice(channels)
        shape = (Dynamic(max(BATCHES)), self.channels, Dynamic(max(SIDES)), Dynamic(max(SIDES)))
        declared = [size if isinstance(size, int) else None for size in shape]
        self.values = [Value(self.model.input(self.noise(()), "x", declared), shape)]
        # Whether this broadcasts along an axis differs from run to run.
        other = self.model.input(self.noise(()), "other", [None] * 4)
        self.values.append(self.node(shape, "Add", self.values[0], other))

    def grow(self, steps):
        menu = [self.unary, self.binary, self.transpose, self.merge, self.tokens, self.slice]
        menu += [self.pad, self.concat, self.reverse, self.positions, self.triangle, self.compress]
        menu += [self.centre, self.softmax, self.scan, self.project, self.gram, self.attend]
        menu += [self.convolve, self.convolve, self.pool, self.resize, self.instance_norm]
        menu += [self.group_norm, self.layer_norm, self.gate, self.decode, self.decode]
        menu += [self.deconvolve, self.upsample, self.dense_block, self.centre_images]
        menu += [self.halves, self.windows, self.tile, self.last]
        while len(self.values) < steps + 2:
            operand = self.rng.choice([self.values[-1], self.rng.choice(self.values)])
            before = len(self.model.nodes)
            result = self.rng.choice(menu)(operand)
            if result and math.prod(map(most, result.shape)) <= MOST_ELEMENTS:
                self.values.append(result)
            else:
                del self.model.nodes[before:]
        return self.finish()

    def chain(self, *steps):
        """Of the steps with these names, each on the result of the one before."""
        for step in steps:
            self.values.append(getattr(self, step)(self.values[-1]))
        return self.finish()

    def finish(self):
        used = {name for node in self.model.nodes for name in node.input}
        self.model.output(*[value.name for value in self.values if value.name not in used])
        return self

    def feeds(self, families: int, members: int) -> list[Arrays]:
        """A family lies in the same buckets. Two sizes are often equal, and a few shapes recur."""
        shapes = []
        for _ in range(families):
            first = self.rng.choice(BATCHES), *self.rng.choices(SIDES, k=2)
            spread = [self.rng.random() < 0.6 for _ in range(4)]
            for _ in range(members):
                batch = self.beside(first[0], BATCHES)
                height, width = (self.beside(side, SIDES) for side in first[1:])
                if bucket(height) == bucket(width) and self.rng.random() < 0.4:
                    width = height
                shape = (batch, self.channels, height, width)
                shapes.append((shape, np.where(spread, shape, 1)))
        shapes += self.rng.choices(shapes, k=members)
        return [{"x": self.noise(x), "other": self.noise(other)} for x, other in shapes]

    def feed(self, batch: int, height: int, width: int) -> Arrays:
        return {
            "x": self.noise((batch, self.channels, height, width)),
            "other": self.noise([1] * 4),
        }

    def beside(self, size, sizes):
        return self.rng.choice([other for other in sizes if bucket(other) == bucket(size)])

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

    def reshaped(self, x, shape, *pieces):
        sizes = self.model.node("Concat", *pieces, axis=0)
        return self.node(shape, "Reshape", x, sizes, allowzero=1)

    def counted(self, start, end):
        return self.model.node("Range", start, end, np.int64(1))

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
        return self.reshaped(x, shape, *pieces)

    # ---- Maps ----

    def unary(self, x):
        return self.node(x.shape, self.rng.choice(["Relu", "Tanh", "Sigmoid", "Sin"]), x)

    def binary(self, x):
        other = self.rng.choice([value for value in self.values if value.shape == x.shape])
        return self.node(x.shape, self.rng.choice(["Add", "Max", "Min"]), x, self.unary(other))

    def positions(self, x):
        axis = self.axis(x)
        counted = self.counted(np.int64(0), self.size(x, axis))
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
        return self.sliced(x, self.axis(x))

    def sliced(self, x, axis):
        start, end, step = self.rng.choice([(1, END, 1), (0, -1, 1), (0, END, 2), (-8, END, 1)])
        shape = resized(x.shape, axis, Dynamic(most(x.shape[axis])))
        return self.node(shape, "Slice", x, [start], [end], [axis], [step])

    def reverse(self, x):
        return self.node(x.shape, "Slice", x, [-1], [-END], [self.axis(x)], [-1])

    def halves(self, x):
        """Swaps them, as a rotary embedding does. The second may be the longer."""
        axis = self.axis(x)
        middle = self.model.node("Div", self.sizes(x, axis, axis + 1), [2])
        first = self.model.node("Slice", x.name, [0], middle, [axis])
        second = self.model.node("Slice", x.name, middle, [END], [axis])
        return self.node(x.shape, "Concat", self.model.node("Neg", second), first, axis=axis)

    def last(self, x):
        """Less its last row, which is found by its number."""
        axis = self.axis(x)
        number = self.model.node("Sub", self.sizes(x, axis, axis + 1), [1])
        return self.node(x.shape, "Sub", x, self.model.node("Slice", x.name, number, [END], [axis]))

    def tile(self, x):
        axis = self.axis(x)
        size = 2 * most(x.shape[axis])
        shape = resized(x.shape, axis, size if x.is_fixed(axis) else Dynamic(size))
        return self.node(shape, "Tile", x, list(resized((1,) * x.rank, axis, 2)))

    def windows(self, x):
        if x.rank > 3:
            return None
        axis, side = self.axis(x), self.rng.choice([2, 4, 7])
        x = self.padded(x, axis, 0, side)
        count = self.model.node("Div", self.sizes(x, axis, axis + 1), [side])
        pieces = self.sizes(x, 0, axis), count, [side], self.sizes(x, axis + 1, x.rank)
        split = Dynamic(most(x.shape[axis]) // side + 1), side
        return self.reshaped(x, (*x.shape[:axis], *split, *x.shape[axis + 1 :]), *pieces)

    def pad(self, x):
        return self.padded(x, self.axis(x), 1, self.rng.choice([2, 4, 7]))

    def padded(self, x, axis, before, multiple):
        """Up to a multiple, as before attention in windows."""
        negated = self.model.node("Neg", self.sizes(x, axis, axis + 1))
        pads = self.model.node(
            "Concat", [before], self.model.node("Mod", negated, [multiple]), axis=0
        )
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

    def centre_images(self, x):
        """Few sums, and long ones."""
        axes = [axis for axis in range(x.rank) if not x.is_fixed(axis)] or [0]
        return self.node(x.shape, "Sub", x, self.model.node("ReduceMean", x.name, axes))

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

    def group_norm(self, x):
        """As PyTorch exports it."""
        if x.rank != 4 or not x.is_fixed(1) or x.shape[1] % 2:
            return None
        length = self.model.node("Mul", self.sizes(x, 2, 3), self.sizes(x, 3, 4))
        length = self.model.node("Mul", length, [x.shape[1] // 2])
        groups = self.reshaped(x, (x.shape[0], 2, Dynamic(0)), self.sizes(x, 0, 1), [2], length)
        normal = self.reshaped(self.instance_norm(groups), x.shape, self.sizes(x, 0, 4))
        scale, shift = self.noise((2, x.shape[1], 1, 1))
        return self.node(x.shape, "Add", self.node(x.shape, "Mul", normal, scale), shift)

    def layer_norm(self, x):
        if not x.is_fixed(-1):
            return None
        return self.node(
            x.shape, "LayerNormalization", x, *self.noise((2, x.shape[-1])), epsilon=1.0
        )

    # ---- Matrix work ----

    def project(self, x):
        return self.projected(x, self.rng.choice([1, 5, 8, 16])) if x.is_fixed(-1) else None

    def projected(self, x, width):
        depth = x.shape[-1]
        product = self.node((*x.shape[:-1], width), "MatMul", x, self.noise((depth, width), depth))
        return self.node(product.shape, "Add", product, self.noise((width,)))

    def gate(self, x):
        if not x.is_fixed(-1):
            return None
        both, shape = self.projected(x, 16), (*x.shape[:-1], 8)
        first, second = (self.node(shape, "Slice", both, [at], [at + 8], [-1]) for at in (0, 8))
        return self.node(shape, "Mul", self.node(shape, "Sigmoid", first), second)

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

    def heads(self, x, count, width):
        """[batch, count, position, width], projected from [batch, position, channels]."""
        shape, whole = (*x.shape[:2], count, width), self.projected(x, count * width)
        split = self.reshaped(whole, shape, self.sizes(x, 0, 2), [count, width])
        return self.permuted(split, [0, 2, 1, 3])

    def cached(self, x, past, heads):
        """Behind those of earlier positions, with each head repeated to make up `heads`."""
        batch, count, length, width = x.shape
        shape = (batch, heads, Dynamic(most(length) + most(past.shape[1])), width)
        x = self.node(shape, "Concat", self.heads(past, count, width), x, axis=2)
        apart = self.model.node("Unsqueeze", x.name, [2])
        repeated = self.node(shape, "Expand", apart, [1, 1, heads // count, 1, 1])
        return self.reshaped(repeated, shape, self.sizes(x, 0, 1), [heads], self.sizes(x, 2, 4))

    def hide_future(self, scores, earlier, total):
        rows = self.model.node("Unsqueeze", self.counted(earlier, total), [1])
        hidden = self.model.node("Greater", self.counted(np.int64(0), total), rows)
        fill = np.float32(self.rng.choice([-np.inf, -1e4]))
        if self.rng.randint(0, 1):
            return self.node(scores.shape, "Where", hidden, fill, scores)
        bias = self.model.node("Where", hidden, fill, np.float32(0))
        return self.node(scores.shape, "Add", scores, bias)

    def decode(self, x):
        """A decoder's attention: heads, a cache, and masks for the future and for each key."""
        x = self.permuted(x, sorted(range(x.rank), key=x.is_fixed))
        x = self.merged(x, 0) if x.rank == 4 else x
        if x.rank != 3 or not x.is_fixed(-1) or most(x.shape[0]) * most(x.shape[1]) ** 2 > 10**5:
            return None
        heads, shared, width = *self.rng.choice([(1, 1), (2, 1), (2, 2), (4, 2)]), 8
        past = self.sliced(self.unary(x), 1)
        queries, keys, values = (self.heads(x, count, width) for count in (heads, shared, shared))
        keys, values = self.cached(keys, past, heads), self.cached(values, past, heads)
        shape = (*queries.shape[:3], keys.shape[2])
        scores = self.node(shape, "MatMul", queries, self.swapped(keys))
        scale = self.model.node("Sqrt", self.floats(self.size(queries, 3)))
        scores = self.node(shape, "Div", scores, scale)
        if self.rng.randint(0, 1):
            column = self.node(keys.shape, "Slice", keys, [0, 0], [1, 1], [1, 3])
            scores = self.node(shape, "Add", scores, self.swapped(column))
        if self.rng.randint(0, 3):
            scores = self.hide_future(scores, self.size(past, 1), self.size(keys, 2))
        mixed = self.node(queries.shape, "MatMul", self.node(shape, "Softmax", scores), values)
        merged = (*x.shape[:2], heads * width)
        mixed = self.permuted(mixed, [0, 2, 1, 3])
        return self.reshaped(mixed, merged, self.sizes(x, 0, 2), [heads * width])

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

    def widen(self, x):
        """A convolution that keeps every size."""
        taps = (x.shape[1], *[3] * (x.rank - 2))
        weights, bias = self.noise((8, *taps), math.prod(taps)), self.noise((8,), 4)
        pads = [1] * 2 * (x.rank - 2)
        return self.node(resized(x.shape, 1, 8), "Conv", x, weights, bias, pads=pads)

    def deconvolve(self, x):
        if x.rank < 3 or not x.is_fixed(1):
            return None
        axes, (side, pad) = x.rank - 2, self.rng.choice([(2, 0), (3, 1), (4, 1)])
        weights = self.noise((x.shape[1], 8, *[side] * axes), x.shape[1] * 2**axes)
        shape = (x.shape[0], 8, *[Dynamic(2 * most(size)) for size in x.shape[2:]])
        lists = {"strides": [2] * axes, "pads": [pad] * 2 * axes}
        return self.node(shape, "ConvTranspose", x, weights, **lists)

    def patches(self, x):
        """A strided convolution of few channels."""
        shape = (x.shape[0], 8, *[Dynamic(most(size)) for size in x.shape[2:]])
        weights = self.noise((8, x.shape[1], 3, 3), 9 * x.shape[1])
        return self.node(shape, "Conv", x, weights, strides=[2, 2], pads=[1] * 4)

    def dense_block(self, x):
        if x.rank < 3 or not x.is_fixed(1):
            return None
        pieces = [self.widen(x)]
        for count in (2, 3):
            pieces.append(self.unary(self.widen(pieces[0] if count == 2 else x)))
            x = self.node(resized(x.shape, 1, 8 * count), "Concat", *pieces, axis=1)
        return x

    def pool(self, x):
        if x.rank < 3:
            return None
        attributes, sizes = self.window(x)
        operator = self.rng.choice(["MaxPool", "AveragePool"])
        return self.node((*x.shape[:2], *sizes), operator, x, **attributes)

    def resize(self, x):
        return self.doubled(x, self.rng.choice(["nearest", "linear"])) if x.rank == 4 else None

    def doubled(self, x, mode):
        shape = (*x.shape[:2], *[Dynamic(2 * most(size)) for size in x.shape[2:]])
        if self.rng.randint(0, 1):
            return self.node(shape, "Resize", x, None, np.float32([1, 1, 2, 2]), mode=mode)
        sizes = self.model.node("Mul", self.sizes(x, 0, 4), [1, 1, 2, 2])
        return self.node(shape, "Resize", x, None, None, sizes, mode=mode)

    def upsample(self, x):
        if x.rank != 4 or not x.is_fixed(1):
            return None
        return self.unary(self.widen(self.doubled(x, "nearest")))
