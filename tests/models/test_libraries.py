"""After patch_onnxruntime, libraries give the same results. `make test-libraries` runs this."""

import os
from unittest import mock

import onnxruntime
import pytest
from harness import assert_l2
from libraries import USES
from provider_sessions import patched

LIMIT = 1e-3


@pytest.fixture
def providers(monkeypatch):
    """The first provider of the session, for each run."""
    seen = []
    for name in "run", "run_with_iobinding":

        def spy(session, *arguments, real=getattr(onnxruntime.InferenceSession, name), **keywords):  # noqa: B008
            seen.append(session.get_providers()[0])
            return real(session, *arguments, **keywords)

        monkeypatch.setattr(onnxruntime.InferenceSession, name, spy)
    return seen


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
@pytest.mark.parametrize("place", ["cpu", pytest.param(0, marks=pytest.mark.real_gpu, id="gpu")])
def test_library(place, use, providers, capfd):
    with mock.patch.dict(os.environ):  # ultralytics hides the GPUs when it is asked for the CPU
        expected = use()
    providers.clear()
    with patched(place), mock.patch.dict(os.environ):
        actual = use()
    assert providers and all(name.startswith("Fastinfer") for name in providers)
    assert "left to ONNX Runtime" not in capfd.readouterr().err
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, str):
            assert ours == theirs
        else:
            assert_l2(ours, theirs, LIMIT)
