"""Small models with products of few rows, which hold a state so that they are planned for steps."""

import tempfile
from pathlib import Path

import numpy as np
from harness import Arrays, Device, Model, assert_close, oracle, serialized

HOLDING = "--state=count:next"
TILES = ["8x8", "16x4", "16x8", "16x16", "32x8"]
# By precision, a share of the largest result: the rounding of operands, or of float32's sums.
TOLERANCES = {"--fp16": 4 * 2**-11, "--bf16": 4 * 2**-8, "": 4 * 2**-11, "--noTF32": 1e-5}


def stepping() -> Model:
    model = Model()
    model.output(model.node("Neg", model.input(np.float32([0]), "count"), name="next"))
    return model


def rms_norm(model, x, scale):
    mean = model.node("ReduceMean", model.node("Mul", x, x), [-1])
    root = model.node("Sqrt", model.node("Add", mean, np.float32(1e-5)))
    return model.node("Mul", model.node("Div", x, root), scale)


def layer_norm(model, x, scale):
    return model.node("LayerNormalization", x, scale, scale[::-1].copy())


def gate(model, x, scale):
    return model.node("Mul", model.node("Mul", x, model.node("Sigmoid", x)), scale)


def as_it_is(_model, x, _scale):
    return x


class Layer:
    """residual + relu(before(x) @ weight + bias), for any number of rows."""

    def __init__(self, before, depth: int, outputs: int, rows: int = 1):
        self.random, self.sizes = np.random.default_rng(depth), {"x": depth, "residual": outputs}
        m = self.model = stepping()
        x, residual = (
            m.input(a, name, ["rows", a.shape[1]]) for name, a in self.feed(rows).items()
        )
        weight = self.noise(depth, outputs) / np.float32(depth**0.5)
        y = m.node("MatMul", before(m, x, self.noise(depth)), weight, name="product")
        y = m.node("Relu", m.node("Add", y, self.noise(outputs)))
        m.output(m.node("Add", y, residual, name="y"))

    def noise(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def feed(self, rows: int) -> Arrays:
        return {name: self.noise(rows, width) for name, width in self.sizes.items()}


def run_steps(device: Device, model: Model, feeds: list[Arrays], *flags: str, **environment):
    """The outputs of each. Each new shape is also planned anew, and the two plans compared."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "model.onnx").write_bytes(serialized(model))
        for step, feed in enumerate(feeds):
            (folder / f"in/{step}").mkdir(parents=True)
            for name, array in feed.items():
                np.save(folder / f"in/{step}/{name}.npy", array)
        flags += (HOLDING, "--device=0", "--noTuning", f"--steps={len(feeds)}")
        flags += (f"--inputDir={folder}/in", f"--outputDir={folder}/out")
        command = device.program, "run", folder / "model.onnx", *flags
        process = device.execute(*command, FASTINFER_CHECK_PLANS=1, **environment)
        assert process.returncode == 0, device.log
        steps = (folder / f"out/{step}" for step in range(len(feeds)))
        return [{path.stem: np.load(path) for path in step.iterdir()} for step in steps]


def assert_as_onnx_runtime(
    device: Device, model: Model, feeds: list[Arrays], precision: str, *flags: str, **environment
) -> None:
    results = run_steps(device, model, feeds, *filter(None, [precision]), *flags, **environment)
    for feed, actual in zip(feeds, results, strict=True):
        expected = oracle(model, model.feeds | feed)
        del expected["next"]
        for name, array in expected.items():
            assert_close(actual[name], array, 0, TOLERANCES[precision] * np.abs(array).max(), name)
