"""Large graphs: the work grows no faster than the nodes, and the results stay right."""

import numpy as np
import onnx
import pytest
from harness import Model, assert_close, made, oracle, stage

from bench.large_graphs import FORMS, write_model

MOST_GROWTH = 15
# Few launches hold all of the weighted slices, so it takes more nodes for a fault to show.
SMALL = dict.fromkeys(FORMS, 300) | {"weighted_slices": 1500}
COMMANDS = {
    "inspect": ["inspect"],
    "run": ["bench", "--noTuning", "--duration=0", "--warmUp=0", "--iterations=2"],
}


def work_of(idle, path, command):
    """Basic blocks and allocated bytes."""
    process = idle.execute(made("build/fastinfer-counted"), command[0], path, *command[1:])
    assert process.returncode == 0, idle.log
    return np.array(process.stderr.splitlines()[-1].split(), float)


@pytest.mark.parametrize("form", FORMS)
def test_ten_times_the_nodes_cost_under_fifteen_times_the_work(idle, tmp_path, form):
    sizes = SMALL[form], 10 * SMALL[form]
    for size in sizes:
        write_model(form, size, tmp_path / f"{size}.onnx")
    for name, command in COMMANDS.items():
        small, large = (work_of(idle, tmp_path / f"{n}.onnx", command) for n in sizes)
        assert max(large / small) < MOST_GROWTH, name


@pytest.mark.parametrize("source", ["guessed", "shapes", "optShapes", "inputDir"])
def test_ten_times_the_inputs_cost_under_fifteen_times_the_work(idle, tmp_path, source):
    def work(count):
        model, folder = Model(), tmp_path / str(count)
        for i in range(count):
            x = model.input(np.ones(2, np.float32), shape=[f"n{i}"])
        model.output(model.node("Neg", x))
        folder.mkdir()
        path, input_dir = stage(model, None, folder)
        shapes = f"--{source}=" + ",".join(f"{name}:2" for name in model.feeds)
        flags = {"guessed": [], "inputDir": [input_dir]}.get(source, [shapes])
        return work_of(idle, path, ["bench", "--device=cpu", "--skipInference", *flags])

    assert max(work(4000) / work(400)) < MOST_GROWTH


def test_nested_concats_need_little_stack(cpu, tmp_path):
    write_model("nested_concats", 3000, tmp_path / "model.onnx")
    command = [made("build/fastinfer-counted"), "inspect", tmp_path / "model.onnx"]
    assert cpu.execute("sh", "-c", 'ulimit -s 256 && exec "$@"', "sh", *command).returncode == 0


def test_every_node_is_in_a_launch_though_many_share_it(cpu, tmp_path):
    path = tmp_path / "model.onnx"
    write_model("repeated_view", 600, path)
    listed = [set(launch["nodes"]) for launch in cpu.inspect(path)]
    assert set.union(*listed) == {node.name for node in onnx.load(path).graph.node}
    assert sorted(map(len, listed))[-2] < 200


@pytest.mark.parametrize("is_weight", [False, True])
def test_a_long_chain_of_views_is_stored_now_and_then(gpu, is_weight):
    model = Model()
    noise = np.random.default_rng(0).random((2, 4, 6), np.float32)
    total = x = model.input(noise[0])
    link = model.constant(noise[1]) if is_weight else x
    for _ in range(12):
        link = model.node("Reshape", model.node("Transpose", link), [4, 6])
        total = model.node("Add", total, model.node("Mul", x, link))
    model.output(total)
    assert_close(gpu.run(model), oracle(model))
    assert len(gpu.inspect(model)) == (1 if is_weight else 2)
