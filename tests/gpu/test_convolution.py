"""Every convolution tactic, forced in turn, against the CPU reference on seeded random shapes.

Hopper's tactics have hundreds of variants, of which each test takes a sample. For all of them, set
FASTINFER_TEST_VARIANTS=1000. FASTINFER_TEST_SEEDS=N tries N sets of shapes.
"""

import dataclasses
import math
import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
from harness import Model, assert_close, oracle, real_gpu

# Values have about unit variance, so a tolerance is absolute as well as relative. It is eight
# roundings of the operands' type, and holds for each element: one wrong pixel fails.
PRECISIONS = {
    "fp16": (["--fp16"], 8 * 2**-11),
    "bf16": (["--bf16"], 8 * 2**-8),
    "tf32": ([], 8 * 2**-11),
    "exact": (["--noTF32"], 1e-4),
}

DENSE = ["plain", "deep", "pointwise", "dilated", "wide", "1-D", "few channels", "variable filter"]
STRIDED = ["strided", "transposed"]
RARE = ["3-D", "grouped", "transposed grouped"]
KINDS = {
    "direct": [*DENSE, *STRIDED, *RARE, "depthwise", "transposed depthwise", "transposed dilated"],
    "gemm": [*DENSE, *STRIDED, *RARE, "depthwise"],
    "mma": [*DENSE, *STRIDED, *RARE],
    "wgmma.halo": [*DENSE, *RARE],
    "wgmma.im2col": [*DENSE, *STRIDED, *RARE],
}

SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 2 if real_gpu() else 1)))
CASES_PER_TEST = 26 if real_gpu() else 5
MOST_VARIANTS = int(os.environ.get("FASTINFER_TEST_VARIANTS", 26 if real_gpu() else 10))
LONGEST_SIDE = 70 if real_gpu() else 19
MOST_PRODUCTS = 15_000_000 if real_gpu() else 1_000_000


@dataclass
class Case:
    """A convolution. `name` names its node, and seeds its data and its epilogue."""

    name: str
    batch: int
    inputs: int
    outputs: int
    size: list[int]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    groups: int = 1
    output_padding: list[int] | None = None  # makes it transposed
    variable_filter: bool = False
    non_finite: tuple[float, ...] = ()  # put at random places of the input

    def output_size(self):
        sizes = []
        for axis, (size, stride) in enumerate(zip(self.size, self.strides, strict=True)):
            reach = (self.kernel[axis] - 1) * self.dilations[axis] + 1
            padding = sum(self.pads[axis :: len(self.size)])
            if self.output_padding:
                sizes.append((size - 1) * stride + reach - padding + self.output_padding[axis])
            else:
                sizes.append((size + padding - reach) // stride + 1)
        return sizes

    def depth(self):
        return self.inputs // self.groups * math.prod(self.kernel)

    def products(self):
        return self.batch * math.prod(self.output_size()) * self.outputs * self.depth()


def propose(rng, kind, name):
    rank = {"1-D": 1, "3-D": 3}.get(kind, 2)
    if kind.startswith("transposed") or kind in ("strided", "depthwise"):
        rank = rng.choice([1, 2, 2, 2])

    def channels():
        return rng.choice([rng.randint(1, 70), 8 * rng.randint(1, 12), 32 * rng.randint(1, 10)])

    def each_axis(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    longest = {1: 8 * LONGEST_SIDE, 2: LONGEST_SIDE, 3: LONGEST_SIDE // 3}[rank]
    size = each_axis(*range(1, longest + 1))
    kernel = rng.choice([[3] * rank, each_axis(1, 2, 3, 4, 5, 7)])
    ones = [1] * rank
    case = Case(name, rng.randint(1, 3), channels(), channels(), size, kernel, ones, ones, [])

    if kind == "deep":
        case.inputs = rng.choice([1280, rng.randint(300, 1280)])
    if kind == "wide":
        case.outputs = rng.choice([1280, rng.randint(300, 1280)])
    if kind == "few channels":
        case.inputs, case.outputs = rng.sample([rng.randint(1, 4), rng.choice([1, 3, 32])], 2)
    if kind == "pointwise":
        case.kernel = ones
    if kind not in DENSE:
        case.strides = each_axis(2, 3) if kind == "strided" else each_axis(1, 2, 2, 3)
    may_dilate = kind not in ("transposed", "transposed grouped")  # only `direct` would take it
    if kind.endswith("dilated") or (may_dilate and rng.random() < 0.15):
        case.dilations = each_axis(1, 2, 2, 3)
    if kind.endswith("grouped"):
        case.groups = rng.choice([2, 3, 4, 8])
        case.inputs, case.outputs = (case.groups * rng.choice([2, 3, 8, 16, 32]) for _ in range(2))
    if kind.endswith("depthwise"):
        case.groups, case.outputs = case.inputs, case.inputs * rng.choice([1, 1, 1, 2])
    if kind.startswith("transposed"):
        case.output_padding = [rng.randrange(stride) for stride in case.strides]
    case.variable_filter = kind == "variable filter" or (kind not in DENSE and rng.random() < 0.15)
    centred = [side // 2 for side in case.kernel * 2]
    uneven = [rng.randint(0, side) for side in case.kernel * 2]
    case.pads = rng.choice([centred, uneven])
    return case


def draw(kinds, first, count):
    """Cases are numbered, and take the kinds in turn."""
    cases = []
    for number in range(first, first + count):
        rng, kind = random.Random(number), kinds[number % len(kinds)]
        case = None
        while not case or min(case.output_size()) < 1 or case.products() > MOST_PRODUCTS:
            case = propose(rng, kind, f"{kind.replace(' ', '-')}-{number}")
        cases.append(case)
    return cases


def add_case(model, case):
    """Adds the convolution and a random epilogue, with an output named after the case."""
    rng = random.Random(case.name)
    numbers = np.random.default_rng(rng.getrandbits(32))
    shape = [case.batch, case.outputs, *case.output_size()]
    ones = [1] * len(case.size)

    def noise(*shape, terms=1):
        return (numbers.uniform(-1, 1, shape) * math.sqrt(3 / terms)).astype(np.float32)

    def activate(y):
        return rng.choice(
            [
                lambda: y,
                lambda: model.node("Relu", y),
                lambda: model.node("LeakyRelu", y, alpha=0.2),
                lambda: model.node("Clip", y, np.float32(-0.5), np.float32(1)),
                lambda: model.node("Mul", y, model.node("Sigmoid", y)),
                lambda: model.node("Gelu", y),
                lambda: model.node("PRelu", y, noise(case.outputs, *ones, terms=3)),
            ]
        )()

    keys = ["strides", "dilations", "pads"] + ["output_padding"] * bool(case.output_padding)
    attributes = {key: getattr(case, key) for key in keys}
    many, few = (case.inputs, case.outputs) if case.output_padding else (case.outputs, case.inputs)
    weights = noise(many, few // case.groups, *case.kernel, terms=case.depth())
    x = noise(case.batch, case.inputs, *case.size)
    for value in case.non_finite:
        x.flat[numbers.integers(x.size)] = value
    y = model.node(
        "ConvTranspose" if case.output_padding else "Conv",
        model.input(x),
        model.input(weights) if case.variable_filter else weights,
        *([noise(case.outputs, terms=4)] if rng.random() < 0.7 else []),
        name=case.name,
        group=case.groups,
        **attributes,
    )
    if rng.random() < 0.15:
        model.output(model.node("Identity", y, name=f"{case.name}.raw"))
    y = activate(y)
    for _ in range(rng.choice([0, 0, 1, 2])):
        scaled = model.node("Mul", y, np.float32(0.6)) if rng.random() < 0.7 else y
        y = model.node("Add", scaled, model.input(noise(*shape, terms=2)))
    if rng.random() < 0.2:
        y = model.node("Relu", y)
    if rng.random() < 0.35:
        widths = rng.choice([[8], [32, 16], [3], [5, 8]])
        pieces = [model.input(noise(case.batch, width, *shape[2:])) for width in widths]
        y = model.node("Concat", pieces[0], y, *pieces[1:], axis=1)
        shape[1] += sum(widths)
    # Only a result that feeds more matrix work is stored channels last, and in 16 bits.
    if rng.random() < 0.5:
        y = model.node("Conv", y, noise(16, shape[1], *ones, terms=shape[1]))
    model.output(model.node("Identity", y, name=f"{case.name}.result"))


def bundle(cases):
    model = Model()
    for case in cases:
        add_case(model, case)
    return model


def compare(actual, expected, tolerance, cases, context):
    for case in cases:
        for name in expected:
            if name.startswith(f"{case.name}."):
                what = f"{context} on {case}"
                assert_close(actual[name], expected[name], tolerance, tolerance, what)


def variants_open_to(case, launches, family, ending):
    """The likeliest first."""
    offered = (launch["candidates"] for launch in launches if case.name in launch["nodes"])
    names = (name for names in offered for name in names)
    return [name for name in names if name.startswith(family) and name.endswith(ending)]


def deal(cases, options, most_variants, rng):
    """Rounds, each of which gives some cases a variant. Of too many variants, half of those kept
    are the cost model's favourites, and half are drawn by lot."""
    favourites = [names[0] for names in options.values() if names][: most_variants // 2]
    everyone = sorted(set().union(*options.values()))
    rng.shuffle(everyone)
    uses = dict.fromkeys(list(dict.fromkeys(favourites + everyone))[:most_variants], 0)
    hands = {case.name: [] for case in cases}
    for name, hand in hands.items():
        if takers := [variant for variant in options[name] if variant in uses]:
            hand.append(min(takers, key=uses.get))
            uses[hand[0]] += 1
    for variant in (variant for variant, count in uses.items() if not count):
        min((hands[name] for name in hands if variant in options[name]), key=len).append(variant)
    return [
        {name: hand[turn] for name, hand in hands.items() if turn < len(hand)}
        for turn in range(max(map(len, hands.values())))
    ]


def force_each_variant(gpu, family, precision, cases, expected, most_variants, ending=""):
    flags, tolerance = PRECISIONS[precision]
    flags = [*flags, f"--tactic={family}"]
    launches = gpu.inspect(bundle(cases), *flags)
    options = {case.name: variants_open_to(case, launches, family, ending) for case in cases}
    declined = [case for case in cases if not options[case.name]]
    # Hopper's tactics have limits of their own, such as on the size of the halo.
    allowed = len(cases) - 1 if family.startswith("wgmma") else 0
    assert len(declined) <= allowed, f"{family} declines {declined}"
    lot = random.Random(precision + cases[0].name)
    for variants in deal(cases, options, most_variants, lot):
        players = [case for case in cases if case.name in variants]
        model = bundle(players)
        forced = [*flags, *(f"--tactic={name}:{variant}" for name, variant in variants.items())]
        launches, actual = gpu.inspect(model, *forced), gpu.run(model, *forced)
        for case in players:
            ran = {launch["tactic"] for launch in launches if case.name in launch["nodes"]}
            assert variants[case.name] in ran, f"{case} ran as {ran}"
            compare(actual, expected, tolerance, [case], variants[case.name])


def require(gpu, family, precision="fp16"):
    if family.startswith("wgmma") and gpu.architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    if family == "mma" and gpu.architecture == "sm_75" and precision != "fp16":
        pytest.skip("needs a GPU after Turing")
    if (family, precision, gpu.architecture) == ("gemm", "bf16", "sm_75"):
        pytest.skip("needs a GPU after Turing")


@pytest.fixture
def reference(cpu, gpu):
    """The CPU reference, without the sanitizers beside a real GPU, where shapes are larger."""
    return dataclasses.replace(cpu, program=gpu.program)


FORCED = [
    (family, precision)
    for family in KINDS
    for precision in PRECISIONS
    if precision != "exact" or "wgmma" not in family
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("family", "precision"), FORCED)
def test_forced_tactic(gpu, reference, family, precision, seed):
    require(gpu, family, precision)
    turn = seed * len(PRECISIONS) + list(PRECISIONS).index(precision)
    cases = draw(KINDS[family], turn * CASES_PER_TEST, CASES_PER_TEST)
    force_each_variant(gpu, family, precision, cases, reference.run(bundle(cases)), MOST_VARIANTS)


def square(name, batch, inputs, outputs, side, kernel, stride=1):
    size, pads = [side, side + 3], [kernel // 2] * 4
    return Case(name, batch, inputs, outputs, size, [kernel] * 2, [stride] * 2, [1, 1], pads)


# Layers of real networks, which fill a GPU with tiles and are too much for the reference.
LARGE = [
    square("dense-block", 1, 96, 32, 250, 3),
    square("stem", 3, 3, 64, 224, 7, stride=2),
    square("bottleneck", 8, 64, 256, 56, 1),
    square("downsample", 24, 64, 128, 56, 3, stride=2),
    square("unet", 2, 1280, 160, 32, 3),
    square("projection", 4, 768, 1920, 16, 1),
]


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("family", KINDS)
def test_forced_tactic_on_large_shapes(gpu, family, precision):
    require(gpu, family, precision)
    force_each_variant(gpu, family, precision, LARGE, oracle(bundle(LARGE)), most_variants=4)


# With an odd number of tiles, a short last chunk, and a last slice that is not full.
DEEP = [
    square("small-image", 1, 520, 96, 5, 3),
    square("few-rows", 1, 1100, 184, 13, 1),
    square("strided", 3, 576, 40, 14, 3, stride=2),
    square("wide", 2, 1024, 320, 8, 1),
]


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("cluster", ["share2", "split2", "split4", "split8"])
def test_clusters(gpu, cluster, precision):
    require(gpu, "wgmma")
    expected = oracle(bundle(DEEP))
    force_each_variant(gpu, "wgmma", precision, DEEP, expected, 8, ending=cluster)


def with_gaps(name, inputs, outputs, size, kernel, stride=1, **rest):
    rank = len(size)
    window = [kernel] * rank, [stride] * rank, [1] * rank, [kernel // 2] * 2 * rank
    return Case(
        name, 2, inputs, outputs, size, *window, non_finite=(np.nan, np.inf, -np.inf), **rest
    )


# Each has zeros added to its filter on the way to the tensor cores.
PADDED = [
    with_gaps("stem", 3, 24, [17, 19], 7, stride=2),
    with_gaps("line", 1, 5, [61], 10, stride=3, variable_filter=True),
    with_gaps("narrow-groups", 32, 32, [6, 9], 3, groups=8),
    with_gaps("odd-groups", 6, 9, [4, 5, 3], 3, groups=3),
    with_gaps("transposed", 16, 3, [5, 6], 3, stride=2, output_padding=[1, 0]),
    with_gaps("transposed-groups", 8, 12, [9], 5, stride=3, groups=4, output_padding=[2]),
]
DEEP_AND_PADDED = [with_gaps("deep", 520, 32, [7, 6], 3, stride=2, output_padding=[1, 1])]


@pytest.mark.parametrize(
    ("family", "precision"),
    FORCED
    if real_gpu()
    else [("direct", "fp16"), ("gemm", "exact"), ("mma", "fp16"), ("mma", "tf32")],
)
def test_nan_and_infinity_reach_only_what_depends_on_them(gpu, reference, family, precision):
    require(gpu, family, precision)
    expected = reference.run(bundle(PADDED))
    assert all(0 < np.isfinite(y).mean() < 1 for y in expected.values())
    force_each_variant(
        gpu, family, precision, PADDED, expected, MOST_VARIANTS if gpu.is_real else 2
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("cluster", ["share2", "split2", "split8"])
def test_nan_and_infinity_in_clusters(gpu, reference, cluster):
    require(gpu, "wgmma")
    expected = reference.run(bundle(DEEP_AND_PADDED))
    force_each_variant(gpu, "wgmma", "fp16", DEEP_AND_PADDED, expected, 4, ending=cluster)


def test_infinite_filter_of_a_transposed_convolution(gpu, cpu):
    rng = np.random.default_rng(0)
    model, weights = Model(), rng.standard_normal((4, 8, 4, 4), np.float32)
    weights[1, 2, 0, 3] = np.inf
    x = model.input(rng.standard_normal((1, 4, 5, 5), np.float32))
    model.output(model.node("ConvTranspose", x, model.input(weights), strides=[2, 2]))
    assert_close(gpu.run(model), cpu.run(model), *[PRECISIONS["tf32"][1]] * 2)


def test_tuned_choice(gpu, reference, tmp_path):
    cases = draw(DENSE, 0, 8) if gpu.is_real else [square("small", 1, 8, 8, 5, 3)]
    flags, tolerance = PRECISIONS["fp16"]
    model = bundle(cases)
    actual = gpu.run(model, *flags, "--verbose", tune=True, FASTINFER_CACHE_DIR=tmp_path)
    assert "tuned " in gpu.log
    compare(actual, reference.run(model), tolerance, cases, "the tuner")


def test_portable_plan_has_nothing_of_hopper(cpu):
    model = bundle([square("layer", 1, 64, 64, 32, 3)])

    def families(*flags):
        launches = cpu.inspect(model, *flags, architecture="sm_90")
        return {name.split(".")[0] for launch in launches for name in launch["candidates"]}

    assert {"mma", "wgmma"} <= families("--fp16")
    assert "mma" in families("--fp16", "--portable")
    assert "wgmma" not in families("--fp16", "--portable")
    assert "wgmma" not in families("--noTF32")


def test_reference_agrees_with_onnx_runtime(reference):
    cases = draw(KINDS["direct"], 0, 2 * len(KINDS["direct"]))
    model = bundle(cases)
    compare(reference.run(model), oracle(model), PRECISIONS["exact"][1], cases, "the reference")
