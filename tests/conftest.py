"""The device fixtures, and a summary that says what the tests ran on."""

import os
import re
from collections import Counter

import harness
import pytest
from scenario_models import two_branches


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: needs a real GPU; the emulator will not do")
    if not harness.real_gpu() and os.environ.get("FASTINFER_REQUIRE_GPU") == "1":
        raise pytest.UsageError("FASTINFER_REQUIRE_GPU is set, but there is no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not harness.real_gpu():
        pytest.skip("needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every tool, so there a test that lacks one fails."""
    report = yield
    if report.skipped and os.environ.get("FASTINFER_REQUIRE_TOOLS") == "1":
        reason = report.longrepr[2]
        if not re.search("GPU|PyTorch|CuPy", reason):
            report.outcome, report.longrepr = "failed", f"FASTINFER_REQUIRE_TOOLS is set. {reason}"
    return report


def pytest_terminal_summary(terminalreporter):
    gpu = harness.real_gpu()
    terminalreporter.write_line(
        f"GPU: real, {gpu}" if gpu else "GPU: emulated on the CPU; no test ran on a real one"
    )
    if other := os.environ.get("FASTINFER_AS_ARCH"):
        terminalreporter.write_line(f"It ran the plans of {other}")
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason.removeprefix('Skipped: ')}")


@pytest.fixture
def cpu():
    """The CPU reference, under the sanitizers."""
    return harness.cpu_device()


@pytest.fixture
def gpu():
    """The real GPU if there is one, and otherwise the emulator."""
    return harness.gpu_device()


@pytest.fixture
def emulator():
    """The emulator, even beside a real GPU."""
    return harness.emulated_device()


@pytest.fixture
def idle():
    """A driver that does nothing, for counting what the host does."""
    return harness.idle_device()


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Each of `cpu` and `gpu` in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def play(tmp_path):
    """Runs one of scenarios/, and returns what it printed."""

    def run(device, scenario, model=None, **environment):
        path = tmp_path / "model.onnx"
        path.write_bytes(harness.serialized(model or two_branches()))
        process = device.execute(device.build("scenarios"), scenario, path, **environment)
        assert process.returncode == 0, device.log
        return device.log

    return run
