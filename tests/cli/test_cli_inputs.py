"""The command line with optional inputs, and with models that declare their tensors loosely."""

import numpy as np
import pytest
from command_line import (
    BRIEFLY,
    MATRIX,
    complaint,
    loosely_declared,
    succeed,
    unwrapped,
    with_defaults,
)
from harness import Model, assert_close, stage

SCALE, BIAS = np.float32([3, 4, 5]), np.float32([-1, 0, 7])


@pytest.mark.parametrize(
    "given", [{}, {"scale": SCALE}, {"bias": BIAS}, {"scale": SCALE, "bias": BIAS}], ids="+".join
)
def test_files_replace_defaults(cpu, given):
    [y] = cpu.run(with_defaults(), inputs={"x": MATRIX, **given}).values()
    assert_close(y, MATRIX * given.get("scale", 2) + given.get("bias", 1))


def test_an_optional_input_by_name(cpu, tmp_path):
    BIAS.tofile(tmp_path / "bias")
    SCALE.tofile(tmp_path / "scale")
    files = f"--loadInputs=bias:{tmp_path}/bias,scale:{tmp_path}/scale"
    [y] = cpu.run(with_defaults(), files, "--shapes=scale:3").values()
    assert_close(y, MATRIX * SCALE + BIAS)


def test_every_command_takes_optional_inputs(gpu, tmp_path):
    arguments = stage(with_defaults(), {"x": MATRIX, "bias": BIAS}, tmp_path)
    ranges = ["--minShapes=x:1x3", "--maxShapes=x:4x3,scale:3", "--infStreams=2"]
    for command in ["bench", *ranges], ["profile"]:
        assert "x:2x3, bias:3\n" in succeed(gpu, *command, *arguments, *BRIEFLY).stdout
    described = unwrapped(succeed(gpu, "inspect", *arguments).stdout)
    assert "optional scale float32 n its default optional bias float32 3 3" in described
    np.save(tmp_path / "y", 2 * MATRIX + BIAS)
    for against in "cpu", tmp_path:
        succeed(gpu, "verify", *arguments, "--noTuning", f"--against={against}")


@pytest.mark.parametrize("flag", ["--shapes", "--optShapes"])
def test_only_its_own_name_has_an_optional_input_made_up(cpu, tmp_path, flag):
    arguments = [*stage(with_defaults(), {}, tmp_path), *BRIEFLY, "--device=cpu"]
    assert "x:4x3\n" in succeed(cpu, *arguments, f"{flag}=*:4x3").stdout
    assert "x:4x3, scale:3\n" in succeed(cpu, *arguments, f"{flag}=*:4x3,scale:3").stdout
    assert "x, scale (optional), bias" in complaint(cpu, 1, *arguments, f"{flag}=sca*:3")


def test_a_file_of_no_input_gets_a_note(cpu, tmp_path):
    arguments = stage(with_defaults(), {"x": MATRIX, "bias": BIAS, "Scale": SCALE}, tmp_path)
    (tmp_path / "inputs/.hidden").touch()
    [line] = succeed(cpu, "run", *arguments, "--dumpOutput", "--device=cpu").stderr.splitlines()
    assert "inputs/Scale.npy is not named after any input" in line


def test_axes_of_one_name_keep_the_sizes_that_they_are_given(cpu, tmp_path):
    model = Model()
    model.output(*(model.node("Neg", model.input(MATRIX, name, ["None"] * 2)) for name in "xy"))
    arguments = [*stage(model, {}, tmp_path), *BRIEFLY, "--device=cpu"]
    assert "x:2x3, y:5x7" in succeed(cpu, *arguments, "--optShapes=x:2x3,y:5x7").stdout


def test_a_list_for_a_scalar_and_an_output_of_another_type(cpu, tmp_path):
    arguments = [*stage(loosely_declared(), {"x": np.float32([2])}, tmp_path), "--device=cpu"]
    succeed(cpu, "run", *arguments, f"--outputDir={tmp_path}")
    assert_close(np.load(tmp_path / "y.npy"), np.float32([-2]))
    assert_close(np.load(tmp_path / "weight.npy"), np.float64(MATRIX) / 3, 0, 0)
    succeed(cpu, "verify", *arguments, f"--against={tmp_path}")
