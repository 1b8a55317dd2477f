"""Fourier transforms, window functions and the mel filter bank."""

import numpy as np
import pytest
from harness import Model, assert_close, assert_l2, oracle

FLOAT32_ERROR = 1e-6
f32 = np.float32


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(f32)


def numpy_dft(x, length, axis, inverse, onesided):
    """ONNX Runtime's own error is too large to judge by."""
    signal = x.astype(np.float64) @ [1, 1j][: x.shape[-1]]
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(signal, length, axis)
    return np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(x.dtype)


def check_transforms(device, cases, *flags):
    model, expected = Model(20), {}
    for shape, length, axis, inverse, onesided in cases:
        x = noise(*shape)
        operands = model.input(x), length and np.int64(length), np.int64(axis)
        name = model.node("DFT", *operands, inverse=inverse, onesided=onesided)
        expected[name] = numpy_dft(x, length, axis, inverse, onesided)
    model.output(*expected)
    assert_l2(device.run(model, *flags), expected, FLOAT32_ERROR)


def test_every_form_at_many_lengths(cpu):
    forms = [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)]
    lengths = [1, 2, 17, 30, 67, 400]
    cases = [((3, 200, 2, parts), n, 1, *form) for n in lengths for parts, *form in forms]
    check_transforms(cpu, [*cases, ((4099, 2), None, 0, 0, 0), ((0, 5, 1), None, 1, 0, 0)])


def test_transforms_in_kernels(gpu):
    cases = [((20, 13, 4, 2), None, 1, 1, 1), ((8, 67, 2), None, 1, 0, 0)]
    check_transforms(gpu, cases, "--fp16")


@pytest.mark.real_gpu
def test_long_transforms(gpu):
    lengths = [1 << 20, 44100, 100003]
    check_transforms(gpu, [((2, n, 2), None, 1, 0, 0) for n in lengths], "--fp16")


def test_the_default_axis_moved_in_opset_20(cpu):
    x = noise(2, 6, 5, 1)
    for opset, axis in ((17, 1), (20, 2)):
        model = Model(opset)
        y = model.output(model.node("DFT", model.input(x)))
        assert_l2(cpu.run(model)[y], numpy_dft(x, None, axis, 0, 0), FLOAT32_ERROR)


def test_a_transform_between_products_stays_in_float32(cpu):
    model = Model(20)
    x = model.node("MatMul", model.input(noise(64, 32)), noise(32, 400))
    y = model.node("DFT", model.node("Unsqueeze", x, [2]), name="transform")
    model.output(model.node("MatMul", model.node("Flatten", y), noise(800, 32)))
    stages = [launch for launch in cpu.inspect(model, "--fp16") if launch["tactic"] == "reduce"]
    assert len(stages) == 3
    assert not any("<f16" in stage["source"] for stage in stages[:-1])


def quiet_spectrum(model, loudness):
    """The parts of the STFT of a product's result, as [batch, frames, bins]."""
    x = model.node("MatMul", model.input(noise(2, 200, 8)), noise(8, 1))
    window = model.node("HannWindow", np.int64(20))
    spectrum = model.node("STFT", model.node("Mul", x, f32(loudness)), np.int64(5), window)
    return [model.node("Gather", spectrum, np.int64(part), axis=3) for part in (0, 1)]


@pytest.mark.parametrize("loudness", [1e-9, 1e6])
def test_phase_of_a_spectrum_in_fp16(gpu, loudness):
    model = Model(17)
    real, imaginary = quiet_spectrum(model, loudness)
    # Atan itself jumps where the real part changes sign.
    phase = model.node("Abs", model.node("Atan", model.node("Div", imaginary, real)))
    model.output(model.node("MatMul", phase, noise(11, 8)))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 4e-3)


@pytest.mark.parametrize("loudness", [1e-5, 3e4])
def test_logarithm_of_a_mel_spectrum_in_fp16(gpu, loudness):
    model = Model(17)
    squares = [model.node("Mul", part, part) for part in quiet_spectrum(model, loudness)]
    mel = model.node("MatMul", model.node("Add", *squares), np.abs(noise(11, 8)), name="mel")
    model.output(model.node("MatMul", model.node("Log", mel), noise(8, 16), name="encoder"))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)
    launches = gpu.inspect(model, "--fp16", "--tactic=mma", architecture="sm_80")
    (encoder,) = (launch for launch in launches if "encoder" in launch["nodes"])
    assert "typedef f16 Element" in encoder["source"]


def test_inverse_transform_of_a_loud_spectrum_in_fp16(gpu):
    """As a vocoder ends, with the transform spelled as a convolution."""
    model = Model(17)
    x = model.node("Conv", model.input(noise(1, 8, 30)), noise(12, 8, 1) / 4)
    level, phase = model.node("Split", x, outputs=2, axis=1)
    magnitude = model.node("Exp", model.node("Add", level, f32(12)))
    parts = [model.node("Mul", magnitude, model.node(wave, phase)) for wave in ("Cos", "Sin")]
    spectrum = model.node("Concat", *parts, axis=1)
    model.output(model.node("ConvTranspose", spectrum, noise(12, 1, 10), strides=[5]))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_a_mel_spectrogram(device):
    model = Model(17)
    window = model.node("HannWindow", np.int64(48))
    spectrum = model.node("STFT", model.input(noise(2, 300, 1)), np.int64(20), window)
    bank = model.node("MelWeightMatrix", *np.int64([12, 48, 16000]), f32(20), f32(7600))
    model.output(spectrum, bank)
    assert_l2(device.run(model), oracle(model), 1e-5)


def test_windows_and_complex_frames(cpu):
    model = Model(17)
    for name in ("HannWindow", "HammingWindow", "BlackmanWindow"):
        model.output(model.node(name, np.int32(9), periodic=0))
        model.output(model.node(name, np.int64(400), output_datatype=11))
    assert_close(cpu.run(model), oracle(model), atol=1e-6)
    model, x = Model(17), noise(2, 50, 2)
    y = model.output(
        model.node("STFT", model.input(x), np.int32(7), None, np.int32(12), onesided=0)
    )
    frames = np.stack([x[:, start : start + 12] for start in range(0, 39, 7)], 1)
    assert_l2(cpu.run(model)[y], numpy_dft(frames, None, 2, 0, 0), FLOAT32_ERROR)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("DFT", [noise(2, 4, 3)], {}, "last axis of 1 or 2"),
        ("DFT", [noise(2, 4, 2), None, np.int64(-1)], {}, "the last axis holds"),
        ("DFT", [noise(2, 4, 2), np.int64(0)], {}, "length of 0"),
        ("DFT", [noise(2, 4, 2), np.int64(2**62)], {}, "cannot transform"),
        ("DFT", [noise(2, 4, 2)], {"onesided": 1}, "needs real input"),
        ("STFT", [noise(1, 9, 1), np.int64(0)], {}, "do not fit"),
        ("STFT", [noise(1, 9, 1), np.int64(1), noise(10)], {}, "do not fit"),
        ("STFT", [noise(1, 9, 1), np.int64(1), noise(4), np.int64(5)], {}, "a window of 4"),
        ("HannWindow", [np.int64(-1)], {}, "negative"),
    ],
)
def test_malformed_nodes(cpu, operator, inputs, attributes, message):
    model = Model(20)
    model.output(model.node(operator, model.input(inputs[0]), *inputs[1:], **attributes))
    assert message in cpu.refusal(model)
