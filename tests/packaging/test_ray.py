"""examples/ray/, on a Ray that is started here on loopback, and only pretends to have GPUs."""

import io
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, Model, assert_close, serialized
from pages import code_blocks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

GPUS = 2
TABLE = np.arange(30, dtype=np.float32).reshape(10, 3)
START_SECONDS = 240


def lookup_model():
    """Also tells each sample how many shared its run."""
    model = Model()
    tokens = model.input(np.int64([[0, 1]]), "tokens", ["batch", 2])
    batch = model.node("Shape", tokens, end=1)
    model.output(model.node("Gather", TABLE, tokens, name="rows"))
    model.output(model.node("Expand", batch, batch, name="batch"))
    return model


@pytest.fixture(scope="module")
def ray():
    # The paths of Ray's sockets must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks each cloud's metadata service, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, means loopback
        patch.setenv("PYTHONPATH", str(ROOT / "python"))
        patch.setenv("no_proxy", "*")
        import ray  # which reads some of those

        local = ray.init(
            "local", num_cpus=4, num_gpus=GPUS, include_dashboard=False, _temp_dir=home
        )
        patch.setenv("RAY_ADDRESS", local.address_info["gcs_address"])
        yield ray
        ray.shutdown()


@pytest.fixture(scope="module")
def url(ray, tmp_path_factory):
    path = tmp_path_factory.mktemp("ray") / "model.onnx"
    path.write_bytes(serialized(lookup_model()))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, ROOT / "examples/ray/deployment.py", path, "--cpu", f"--port={port}"]
    server, deadline = subprocess.Popen(command), time.monotonic() + START_SECONDS
    try:
        while not is_serving(url := f"http://127.0.0.1:{port}/"):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        yield url
    finally:
        server.terminate()
        server.wait()


def is_serving(url):
    try:
        return isinstance(ask(url, tokens=[0, 0]), dict)
    except OSError:
        return False


def post(url, body):
    """The outputs, or the message with which the request was refused."""
    try:
        with urllib.request.urlopen(url, body) as reply:
            return dict(np.load(io.BytesIO(reply.read())))
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        return error.read().decode()


def ask(url, **sample):
    body = io.BytesIO()
    np.savez(body, **sample)
    return post(url, body.getvalue())


def ask_at_once(url, samples):
    with ThreadPoolExecutor(len(samples)) as pool:
        return list(pool.map(lambda tokens: ask(url, tokens=tokens), samples))


def test_every_gpu_has_a_replica(ray, url):
    from ray import serve

    (replicas,) = serve.status().applications["default"].deployments.values()
    assert sum(replicas.replica_states.values()) == GPUS
    assert "GPU" not in ray.available_resources()


def test_requests_share_runs_and_get_their_own_rows(url):
    samples = [[i % 10, i // 10] for i in range(100)]
    replies = ask_at_once(url, samples)
    for tokens, reply in zip(samples, replies, strict=True):
        assert_close(reply["rows"], TABLE[tokens])
    assert max(reply["batch"] for reply in replies) > 1


def test_bad_requests_fail_alone(url):
    samples = [[1, 2], [1, 99], [3, 4], [1.0, 2.0], [1, 2, 3], ["a", "b"]]
    faults = [None, "rows", None, "float64", "shape", "no type like"]
    replies = ask_at_once(url, samples * 10)
    for tokens, fault, reply in zip(samples * 10, faults * 10, replies, strict=True):
        if fault:
            assert isinstance(reply, str) and fault in reply
        else:
            assert_close(reply["rows"], TABLE[tokens])
    assert "inputs are ['tokens']" in ask(url, words=[1, 2])
    assert ".npz" in post(url, b"{}")


def test_client_in_the_docs(url):
    (client,) = code_blocks("ray.md", "python")
    names = {}
    exec(client.replace("http://127.0.0.1:8000/", url), names)
    assert_close(names["outputs"]["rows"], TABLE[[3, 7]])
