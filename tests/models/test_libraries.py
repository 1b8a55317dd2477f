"""After patch_onnxruntime, libraries give the same results. `make test-libraries` runs this."""

import os
from unittest import mock

import onnx
import onnxruntime
import pytest
from harness import assert_l2, oracle
from libraries import USES, kokoro, kokoro_onnx
from provider_sessions import RECORD_DIVISION, division, open_session, outputs_of, patched

LIMIT = 1e-3

on_each_device = pytest.mark.parametrize(
    "place", ["cpu", pytest.param(0, marks=pytest.mark.real_gpu, id="gpu")]
)


@pytest.fixture
def sessions(monkeypatch):
    """Those that have run. Each records which provider has each node."""
    seen, create = set(), onnxruntime.InferenceSession.__init__

    def recording(session, path_or_bytes, sess_options=None, *arguments, **keywords):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.add_session_config_entry(RECORD_DIVISION, "1")
        create(session, path_or_bytes, sess_options, *arguments, **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", recording)
    for name in "run", "run_with_iobinding":

        def spy(session, *arguments, real=getattr(onnxruntime.InferenceSession, name), **keywords):  # noqa: B008
            seen.add(session)
            return real(session, *arguments, **keywords)

        monkeypatch.setattr(onnxruntime.InferenceSession, name, spy)
    return seen


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
@on_each_device
def test_library(place, use, sessions):
    with mock.patch.dict(os.environ):  # ultralytics hides the GPUs when it is asked for the CPU
        expected = use()
    sessions.clear()
    with patched(place), mock.patch.dict(os.environ):
        actual = use()
    assert sessions
    for partitions, left in map(division, sessions):
        assert partitions and not left
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, str):
            assert ours == theirs
        else:
            assert_l2(ours, theirs, LIMIT)


@on_each_device
def test_kokoro_on_each_side_of_its_spectrum(place):
    """It takes an STFT's phases. At frequency 0 the imaginary part is 0, but ONNX Runtime leaves a
    rounding error, whose sign turns the phase by 2 pi. So it goes on from our spectrum here."""
    session = onnxruntime.InferenceSession
    with mock.patch.object(session, "run", autospec=True, side_effect=session.run) as run:
        kokoro_onnx()
    feed, model = run.call_args.args[2], onnx.load(kokoro())
    (stft,) = [node for node in model.graph.node if node.op_type == "STFT"]
    spectrum = onnx.helper.make_tensor_value_info(stft.output[0], onnx.TensorProto.FLOAT, None)
    model.graph.output.append(spectrum)
    ours = outputs_of(open_session(place, model), feed)
    assert_l2(ours[spectrum.name], oracle(model, feed)[spectrum.name], LIMIT)
    model.graph.node.remove(stft)
    model.graph.input.append(spectrum)
    theirs = oracle(model, {**feed, spectrum.name: ours[spectrum.name]})
    assert_l2(ours["waveform"], theirs["waveform"], LIMIT)
