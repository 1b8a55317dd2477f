"""Inputs and outputs bound as uint8 pictures, against the same conversion in NumPy."""

import fastinfer
import numpy as np
import pytest
from fastinfer import Pixels
from harness import Model, assert_close, oracle, serialized

IMAGENET = {"mean": (0.485, 0.456, 0.406), "deviation": (0.229, 0.224, 0.225)}


def picture(channels):
    return np.random.default_rng(channels).integers(0, 256, (2, 5, 7, channels), np.uint8)


def amplifier(channels, element=np.float32):
    """Its results pass both ends of a byte's range."""
    model = Model()
    x = model.input(np.zeros((1, channels, 1, 1), element), "x", ["n", channels, "h", "w"])
    gains = np.linspace(0.7, 1.9, channels).astype(element).reshape(-1, 1, 1)
    model.output(model.node("Sub", model.node("Mul", x, gains), element(0.2), name="y"))
    return model


def session(model, **pixels):
    return fastinfer.InferenceSession(serialized(model), device="cpu", pixels=pixels)


def terms(binding, channels):
    order = [2, 1, 0, 3][:channels] if binding.bgr and channels > 2 else list(range(channels))
    mean, deviation = (
        np.resize(v, channels)[:, None, None] for v in (binding.mean, binding.deviation)
    )
    return order, mean, deviation


def from_pixels(binding, pixels):
    order, mean, deviation = terms(binding, pixels.shape[3])
    planes = pixels.transpose(0, 3, 1, 2)[:, order]
    return ((planes * binding.scale - mean) / deviation).astype(np.float32)


def to_pixels(binding, y):
    order, mean, deviation = terms(binding, y.shape[1])
    return np.clip((y * deviation + mean) / binding.scale, 0, 255)[:, order].transpose(0, 2, 3, 1)


BINDINGS = [
    (3, Pixels()),
    (3, Pixels(bgr=True, **IMAGENET)),
    (3, Pixels(scale=1, mean=127.5, deviation=127.5)),
    (1, Pixels(bgr=True, mean=0.5)),
    (4, Pixels(bgr=True, mean=(0.1, 0.2, 0.3, 0.4))),
]


@pytest.mark.parametrize(("channels", "binding"), BINDINGS)
def test_each_end(channels, binding):
    model, pixels = amplifier(channels), picture(channels)
    x = from_pixels(binding, pixels)
    y = oracle(model, {"x": x})["y"]
    assert_close(session(model, x=binding).run(None, {"x": pixels})[0], y)
    [levels] = session(model, y=binding).run(None, {"x": x})
    assert levels.dtype == np.uint8
    np.testing.assert_allclose(levels, to_pixels(binding, y), atol=0.501)


def test_a_wildcard_binds_only_pictures_and_an_engine_remembers(tmp_path):
    model = amplifier(3, np.float16)
    model.output(model.node("Neg", model.input(np.float32([1, 2]), "other"), name="negated"))
    bound = session(model, **{"*": Pixels(bgr=True, **IMAGENET)})
    bound.save_engine(tmp_path / "model.engine")
    loaded = fastinfer.InferenceSession(tmp_path / "model.engine", device="cpu")
    assert [(x.type, x.shape) for x in loaded.get_inputs()] == [
        ("tensor(uint8)", ["n", "h", "w", 3]),
        ("tensor(float)", [2]),
    ]
    feed = {"x": picture(3), "other": model.feeds["other"]}
    np.testing.assert_equal(loaded.run(None, feed), bound.run(None, feed))


def test_a_run_of_several_segments():
    model = amplifier(3)
    found = model.node("NonZero", model.node("Greater", "y", np.float32(1)))
    model.output(model.node("Neg", found, name="found"), model.node("Neg", "x", name="negated"))
    expected = oracle(model, {"x": from_pixels(Pixels(), picture(3))})
    actual = session(model, x=Pixels()).run(list(expected), {"x": picture(3)})
    assert_close(dict(zip(expected, actual, strict=True)), expected)


@pytest.mark.parametrize(
    ("channels", "pixels", "message"),
    [
        (3, {"z": Pixels()}, '"z" matches no input or output'),
        (5, {"x": Pixels()}, "at most 4 channels"),
        (3, {"x": Pixels(mean=np.nan)}, "not finite"),
    ],
)
def test_refusals(channels, pixels, message):
    with pytest.raises(fastinfer.Error, match=message):
        session(amplifier(channels), **pixels)


def test_too_many_numbers():
    with pytest.raises(ValueError, match="mean must be one number, or 3 or 4"):
        session(amplifier(3), x=Pixels(mean=(1, 2)))
