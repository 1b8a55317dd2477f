"""Models with the inputs and outputs that scenarios/ expects."""

import numpy as np
from harness import Model


def noise(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def bare_inputs():
    """A model with the inputs that the scenarios give, and no nodes yet."""
    model = Model()
    image = model.input(noise(1, 4, 5, 7), "image", ["n", 4, "h", "w"])
    return model, image, model.input(noise(3, 8), "rows", ["m", 8])


def two_branches():
    """Our own kernels touch the caller's image, and cuBLASLt the caller's rows."""
    model, image, rows = bare_inputs()
    hidden = model.node("Conv", image, noise(8, 4, 3, 3), noise(8), pads=[1] * 4)
    detail = model.node("Conv", model.node("Tanh", hidden), noise(4, 8, 3, 3), pads=[1] * 4)
    model.output(model.node("Add", detail, image, name="sharpened"))
    model.output(model.node("Gemm", rows, noise(8, 8), noise(8), name="projected"))
    return model
