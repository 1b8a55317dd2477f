"""The examples, built by the commands in their header comments, and the upscaler in detail."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from harness import ROOT, Model, assert_l2, oracle, serialized
from PIL import ExifTags, Image, ImageDraw, ImageOps
from sanitized_python import sanitized_python
from toolkit import nvcc

CLASSIFIER = ROOT / "examples/classifier.onnx"
UPSCALER = ROOT / "examples/upscale/model.onnx"
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """Tests run in a stand-in for the repository's root, which they may litter."""
    for name in ["fastinfer.h", "fastinfer_kernels.cuh", "onnx_mini.h"]:
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def picture_libraries():
    headers = ["-include", "stb/stb_image.h", "-include", "libexif/exif-data.h"]
    if subprocess.run(["cc", "-E", *headers, "-xc", "/dev/null"], capture_output=True).returncode:
        pytest.skip("needs libstb-dev and libexif-dev")


def build_as_its_header_says(source):
    """Returns the header's second command, which runs the program."""
    header = (ROOT / "examples" / source).read_text().partition("*/")[0]
    build, run = map(shlex.split, re.findall(r"^ +((?:nvcc |\./).*)", header, re.MULTILINE))
    process = subprocess.run([nvcc(), *build[1:]], capture_output=True, text=True)
    assert process.returncode == 0 and not process.stderr, process.stderr
    return run


def output_of(device, *command):
    # Like Python, a program that nvcc built lacks the runtimes that the emulator needs.
    process = device.execute(*command, **sanitized_python() if device.kind == "emulator" else {})
    assert process.returncode == 0, device.log
    return process.stdout


# ---- hello, custom_operator and zero_copy ----


def test_hello_prints_the_scores_of_a_blank_picture(gpu):
    blank = np.zeros((1, 3, 96, 96), np.float32)
    classifier = Path("examples/classifier.onnx")
    if not gpu.is_real:  # hello tunes, and the real one would take the emulator half a minute
        model = Model()
        row = model.node("Flatten", model.input(blank, "image"))
        corner = model.node("Slice", row, [0], [10], [1])
        model.output(model.node("Add", corner, np.arange(10, dtype=np.float32), name="logits"))
        classifier.write_bytes(serialized(model))
    scores = output_of(gpu, *build_as_its_header_says("hello.c")).split()
    assert_l2(np.float32(scores), oracle(classifier, {"image": blank})["logits"][0], 5e-3)


def test_custom_operator_computes_snake_inside_the_convolution(gpu):
    lines = output_of(gpu, *build_as_its_header_says("custom_operator.c")).splitlines()
    smooth = np.convolve(np.arange(64) / 64, [0.25, 0.5, 0.25], "same")[::16]
    assert np.float64(lines[:4]) == pytest.approx(smooth + np.sin(4 * smooth) ** 2 / 4, abs=2e-3)
    assert "Conv+Snake" in [line.split()[0] for line in lines[4:]]


def test_zero_copy_says_when_it_has_no_gpu(cpu):
    process = cpu.execute(*build_as_its_header_says("zero_copy.cu"), CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1 and re.fullmatch("zero_copy: .*CUDA.*\n", process.stderr)


@pytest.mark.real_gpu
def test_zero_copy_judges_each_frame(gpu):
    lines = output_of(gpu, *build_as_its_header_says("zero_copy.cu")).splitlines()
    assert len(lines) == 8
    _, channel, y, x = np.indices((1, 3, 96, 96))
    for frame, line in enumerate(lines):
        image = np.float32(frame * np.sin((x + channel * y) / (frame + 1)))
        odds = np.exp(oracle(CLASSIFIER, {"image": image})["logits"][0])
        verdict = re.fullmatch(rf"frame {frame}: class (\d), probability (.*)", line)
        # Either class of a near tie will do.
        claims = [odds[int(verdict[1])] / odds.sum(), float(verdict[2])]
        assert claims == pytest.approx([odds.max() / odds.sum()] * 2, abs=3e-3)


# ---- upscale ----


@pytest.fixture
def upscale(picture_libraries):
    def run(device, *arguments, model=UPSCALER, status=0):
        if not isinstance(model, Path):
            Path("model.onnx").write_bytes(serialized(model))
            model = "model.onnx"
        where = "--cpu" if device.kind == "cpu" else "--noTuning"
        process = device.execute(device.build("upscale"), where, f"--model={model}", *arguments)
        assert process.returncode == status, device.log
        return process

    return run


def scene():
    """Shapes and lettering with smooth edges, 96x64."""
    canvas = Image.new("RGB", (384, 256), "wheat")
    pen = ImageDraw.Draw(canvas)
    pen.ellipse((20, 20, 200, 150), "firebrick")
    pen.polygon([(230, 10), (370, 70), (150, 140)], "steelblue")
    pen.text((20, 130), "onnx", "black", font_size=130)
    return canvas.reduce(4)


def noise(path, width, height, channels=3):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(path)
    return pixels


def read(path):
    with Image.open(path) as picture:
        return np.atleast_3d(picture)


def toy(scale=2, height="height", width="width", dtype=np.float32, block=1):
    """One convolution. Like Real-ESRGAN's x2 network, it may first fold blocks into channels."""
    model = Model()
    x = model.input(np.zeros((), dtype), "input", [1, 3, height, width])
    x = model.node("SpaceToDepth", x, blocksize=block)
    shape = (3 * (scale * block) ** 2, 3 * block**2, 3, 3)
    filters = np.random.default_rng(0).dirichlet(np.full(np.prod(shape[1:]), 0.2), shape[0])
    x = model.node("Conv", x, filters.reshape(shape).astype(dtype), pads=[1] * 4)
    model.output(model.node("DepthToSpace", x, name="output", blocksize=scale * block))
    return model


def enlarged(model, rgb):
    """What ONNX Runtime makes of the bytes of a picture."""
    output = oracle(model, {"input": np.float32(rgb.transpose(2, 0, 1)[None] / 255)})["output"]
    return (output[0].transpose(1, 2, 0).clip(0, 1) * 255).round()


def assert_within_one_level(path, expected):
    np.testing.assert_allclose(read(path), expected, rtol=0, atol=1)


def psnr(pixels, original):
    return 10 * np.log10(255**2 / np.mean((np.float64(pixels) - np.float64(original)) ** 2))


def test_upscale_equals_onnx_runtime_and_beats_bicubic(gpu, picture_libraries):
    original = scene()
    small = original.resize((24, 16), Image.Resampling.BICUBIC)
    small.save("logo.png")
    small.crop((0, 0, 21, 13)).save("photo.jpg", quality=100, subsampling=0)
    command = build_as_its_header_says("upscale/upscale.c")
    printed = output_of(gpu, *command, *[] if gpu.is_real else ["--noTuning"])
    assert re.findall(r"(.*) in [\d.]+ ms", printed) == [
        "photo-upscaled.jpg: 21x13 to 84x52",
        "logo-upscaled.png: 24x16 to 96x64",
    ]
    assert_within_one_level("logo-upscaled.png", enlarged(UPSCALER, read("logo.png")))
    bicubic = small.resize(original.size, Image.Resampling.BICUBIC)
    assert psnr(read("logo-upscaled.png"), original) > psnr(bicubic, original) + 2
    assert Path("photo-upscaled.jpg").read_bytes().startswith(b"\xff\xd8")
    assert psnr(read("photo-upscaled.jpg"), enlarged(UPSCALER, read("photo.jpg"))) > 35


def test_the_bundled_model_is_small():
    assert UPSCALER.stat().st_size < 300_000


def test_upscale_takes_real_esrgan(cpu, upscale):
    model, pixels = FIXTURES / "esrgan/model.onnx", noise("a.png", 7, 5)
    upscale(cpu, "a.png", model=model)
    assert_within_one_level("a-upscaled.png", enlarged(model, pixels))


@pytest.mark.parametrize(("mode", "byte_order"), [("RGB", "<"), ("L", ">")])
def test_upscale_turns_photographs_upright(cpu, upscale, mode, byte_order):
    names = [f"{orientation}.jpg" for orientation in range(10)]  # 0 and 9 mean nothing
    for orientation, name in enumerate(names):
        exif = Image.Exif()
        exif.endian, exif[ExifTags.Base.Orientation] = byte_order, orientation
        scene().reduce(4).convert(mode).save(name, exif=exif, quality=100, subsampling=0)
    same = Model()
    same.output(same.node("Identity", same.input(np.float32(0), "input", [1, 3, "h", "w"])))
    upscale(cpu, *names, model=same)
    for name in names:
        with Image.open(name) as stored:
            upright = ImageOps.exif_transpose(stored).convert("RGB")
        assert psnr(read(name.replace(".", "-upscaled.")), upright) > 35, name


def test_upscale_takes_a_float16_export(device, upscale):
    pixels = noise("a.png", 7, 5)
    upscale(device, "--fp16", "a.png", model=toy(dtype=np.float16))
    assert_within_one_level("a-upscaled.png", enlarged(toy(), pixels))


@pytest.mark.parametrize("channels", [1, 2, 4], ids=["grey", "grey_alpha", "rgba"])
def test_grey_and_alpha_are_enlarged_as_grey_pictures(cpu, upscale, channels):
    pixels = noise("a.png", 7, 5, channels)
    upscale(cpu, "a.png", model=toy())
    planes = [enlarged(toy(), pixels[..., [c] * 3]).mean(2) for c in range(channels)]
    if channels == 4:
        planes[:3] = [enlarged(toy(), pixels[..., :3])]
    assert_within_one_level("a-upscaled.png", np.dstack(planes))


@pytest.mark.parametrize(
    ("model", "width", "height"),
    [(toy(), 1030, 2), (toy(), 1, 1025), (toy(height=8, width=12), 29, 19)],
    ids=["wide", "tall", "fixed_size"],
)
def test_tiles_leave_no_seams(cpu, upscale, model, width, height):
    pixels = noise("a.png", width, height)
    upscale(cpu, "a.png", model=model)
    assert_within_one_level("a-upscaled.png", enlarged(toy(), pixels))


@pytest.mark.parametrize("needs", [{"height": 8, "width": 8}, {"block": 2}], ids=["fixed", "even"])
def test_a_picture_is_padded_to_a_size_that_the_model_takes(cpu, upscale, needs):
    padded = np.pad(noise("a.png", 7, 5), [(0, 3), (0, 1), (0, 0)], "edge")
    upscale(cpu, "a.png", model=toy(**needs))
    assert_within_one_level("a-upscaled.png", enlarged(toy(**needs), padded)[:10, :14])


def test_a_bad_file_does_not_stop_the_others(cpu, upscale):
    pixels = noise("good.png", 7, 5)
    noise("long.png", 40_000, 1)
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:60])
    Path("text.jpg").write_text("not a picture")
    pictures = ["missing.png", "cut.png", "text.jpg", "long.png", "good.png"]
    assert upscale(cpu, *pictures, model=toy(), status=1).stderr.splitlines() == [
        "missing.png: No such file or directory",
        "cut.png: damaged, or not a PNG or JPEG picture",
        "text.jpg: damaged, or not a PNG or JPEG picture",
        "long.png: the result would be too large to write",
    ]
    assert [path.name for path in Path().glob("*-upscaled.*")] == ["good-upscaled.png"]
    assert_within_one_level("good-upscaled.png", enlarged(toy(), pixels))


def test_an_input_is_never_replaced(cpu, upscale):
    noise("a.png", 7, 5)
    pixels = noise("a-upscaled.png", 3, 2)
    process = upscale(cpu, "a.png", "a-upscaled.png", model=toy(), status=1)
    assert process.stderr == "a-upscaled.png: File exists\n"
    np.testing.assert_array_equal(read("a-upscaled.png"), pixels)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (FIXTURES / "esrgan_u8/model.onnx", "no input or output that is float NCHW"),
        (CLASSIFIER, "a.png: the model's output is not an RGB picture"),
    ],
    ids=["bytes", "classifier"],
)
def test_other_kinds_of_model_are_refused(cpu, upscale, model, message):
    noise("a.png", 7, 5)
    assert message in upscale(cpu, "a.png", model=model, status=1).stderr
    assert not Path("a-upscaled.png").exists()


@pytest.mark.parametrize("arguments", [[], ["--sharpen", "a.png"]], ids=["no_picture", "bad_flag"])
def test_a_wrong_command_gets_the_usage(cpu, upscale, arguments):
    assert "usage: upscale" in upscale(cpu, *arguments, status=2).stderr


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_asking_for_help_is_no_mistake(cpu, upscale, flag):
    process = upscale(cpu, flag)
    assert process.stdout.startswith("usage: upscale") and not process.stderr


# ---- The Ray example's replica, with no Ray; packaging/test_ray.py has the rest ----


@pytest.fixture
def replica_of(monkeypatch):
    for name in "ray", "starlette.requests", "starlette.responses":
        monkeypatch.setitem(sys.modules, name, MagicMock())
    replica = runpy.run_path("examples/ray/deployment.py")["Replica"]
    return lambda model: replica(serialized(model), {"device": "cpu"})


def test_a_replica_serves_a_model_whose_batch_is_one(replica_of):
    replica = replica_of(CLASSIFIER)
    images = np.random.default_rng(0).random((2, 3, 96, 96), np.float32)
    replies = replica.run([{"image": image} for image in images])
    for image, reply in zip(images, replies, strict=True):
        assert_l2(reply["logits"], oracle(CLASSIFIER, {"image": image[None]})["logits"][0], 1e-4)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("axes", [(0,), (0, 1)], ids=["vector", "scalar"])
def test_a_replica_serves_an_output_with_no_batch_axis(replica_of, axes, count):
    model, rows = Model(), np.arange(3 * count, dtype=np.float32).reshape(count, 3)
    x = model.input(rows, "x", ["batch", 3])
    model.output(model.node("Neg", x, name="negated"))
    model.output(model.node("ReduceSum", x, np.int64(axes), keepdims=0, name="sum"))
    replies = replica_of(model).run([{"x": row} for row in rows])
    for row, reply in zip(rows, replies, strict=True):
        np.testing.assert_array_equal(reply["negated"], -row, strict=True)
        np.testing.assert_array_equal(reply["sum"], row[None].sum(axes), strict=True)
