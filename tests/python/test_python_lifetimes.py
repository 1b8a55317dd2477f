"""When the Python package frees models and contexts: after failures, bursts and Ctrl-C."""

import contextlib
import dis
import gc
import itertools
import os
import sys
import threading
from collections import Counter

import fastinfer
import numpy as np
import onnx
import pytest
from bursts import burst
from fastinfer import _c, _contexts, _handles
from harness import Model, assert_close, serialized

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FEED, BAD_FEED = {"x": X}, {"x": X[0]}


def doubling():
    model = Model()
    model.output(model.node("Mul", model.input(X, "x"), np.full_like(X, 2), name="y"))
    return model


SOURCE = serialized(doubling())


def open_session(source=SOURCE):
    return fastinfer.InferenceSession(source, device="cpu")


@pytest.fixture
def alive(monkeypatch):
    """Counts the library's models and contexts, with the garbage collector off."""
    counts = Counter()

    def count(name, kind, step):
        function = getattr(_c, name)

        def counted(*arguments):
            result = function(*arguments)
            counts[kind] += step * bool(result if step > 0 else arguments[0])
            return result

        monkeypatch.setattr(_c, name, counted)

    gc.collect()
    gc.disable()
    count("load_file", "models", 1)
    count("load_memory", "models", 1)
    count("model_free", "models", -1)
    count("context_create", "contexts", 1)
    count("context_free", "contexts", -1)
    yield counts
    gc.enable()


# ---- del ----


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("feed", [FEED, BAD_FEED, {}], ids=["good", "refused", "misnamed"])
@pytest.mark.parametrize("method", ["run", "prepare"])
def test_del_frees_at_once(alive, tmp_path, is_external, feed, method):
    path = tmp_path / "model.onnx"
    onnx.save(doubling().proto(), path, save_as_external_data=is_external, size_threshold=0)
    session = open_session(path)
    burst(session, FEED, 2)
    with contextlib.suppress(fastinfer.Error, ValueError):
        session.run(None, feed) if method == "run" else session.prepare(feed)
    assert alive == Counter(models=1, contexts=2)
    del session
    assert not +alive


def test_failed_load_does_not_keep_the_bytes(alive):
    source = bytes([0xFF]) * 100
    before = sys.getrefcount(source)
    with contextlib.suppress(fastinfer.Error):
        open_session(source)
    assert sys.getrefcount(source) == before and not +alive


# ---- Idle contexts ----


@pytest.fixture
def timers(monkeypatch):
    """The timers that wait, which go off only when the test says so."""
    waiting = []

    class Timer(threading.Timer):
        def start(self):
            waiting.append(self)

        def is_alive(self):
            return self in waiting

    monkeypatch.setattr(threading, "Timer", Timer)
    return waiting


@pytest.mark.parametrize("is_prepared", [False, True])
def test_spare_contexts_go_once_they_have_been_idle(alive, timers, monkeypatch, is_prepared):
    session = open_session()
    session.prepare(FEED) if is_prepared else session.run(None, FEED)
    assert not timers
    burst(session, FEED, 4)
    monkeypatch.setattr(_contexts, "IDLE_SECONDS", 3600)
    timers.pop().function()
    assert alive["contexts"] == 4

    session.run(None, FEED)
    monkeypatch.setattr(_contexts, "IDLE_SECONDS", 0)
    while timers:
        timers.pop().function()
    assert alive["contexts"] == 1
    assert_close(session.run(None, FEED)[0], 2 * X)
    assert alive["contexts"] == 1


@pytest.mark.parametrize("failures", [1, 2, 3])
def test_prepared_contexts_are_the_last_to_make_room(alive, timers, monkeypatch, failures):
    session, run, seen = open_session(), fastinfer._runner.run, []
    session.prepare(FEED)
    burst(session, FEED, 3)

    def short_of_memory(context, *arguments):
        seen.append((alive["contexts"], context.is_prepared))
        if len(seen) <= failures:
            error = fastinfer.Error("out of memory")
            error.status = "memory"
            raise error
        return run(context, *arguments)

    monkeypatch.setattr(fastinfer._runner, "run", short_of_memory)
    with pytest.raises(fastinfer.Error) if failures == 3 else contextlib.nullcontext():
        assert_close(session.run(None, FEED)[0], 2 * X)
    assert [is_prepared for _, is_prepared in seen] == [True, True, False][: failures + 1]
    assert [count for count, _ in seen[:2]] == [3, 1]


def test_trim_waits_for_a_run(alive, monkeypatch):
    session, run, sleep = open_session(), _c.run, _contexts.time.sleep
    is_running, is_awaited = threading.Event(), threading.Event()
    monkeypatch.setattr(_c, "run", lambda *a: (is_running.set(), is_awaited.wait(60), run(*a)))
    monkeypatch.setattr(_contexts.time, "sleep", lambda s: (is_awaited.set(), sleep(s)))
    worker = threading.Thread(target=session.run, args=(None, FEED))
    worker.start()
    is_running.wait(60)
    session.trim()
    assert is_awaited.is_set()
    worker.join()
    assert alive["contexts"] == 0


# ---- Ctrl-C ----

FINALIZER = _handles._free.__code__


def interrupted(action, step):
    """Raises KeyboardInterrupt at that step of the package. Returns it, if it came.

    A step is the start of a line, or the end of a call, where Python looks for signals.
    """
    steps, calling = itertools.count(), set()

    def trace(frame, event, _):
        code = frame.f_code
        # Python ignores an exception in a finalizer.
        if os.path.dirname(code.co_filename) != fastinfer.__path__[0] or code is FINALIZER:
            return None
        if sys.exc_info()[0] is GeneratorExit:
            return None
        frame.f_trace_opcodes = True
        is_step = event == "line" or (event == "opcode" and id(frame) in calling)
        calling.discard(id(frame))
        if is_step and next(steps) == step:
            raise KeyboardInterrupt
        if event == "opcode" and dis.opname[code.co_code[frame.f_lasti]].startswith("CALL"):
            calling.add(id(frame))
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as interrupt:
        return [interrupt]
    except fastinfer.Error:
        pass
    finally:
        sys.settrace(None)
    return []


ACTIONS = {
    "run": lambda session: session.run(None, FEED),
    "failed run": lambda session: session.run(None, BAD_FEED),
    "prepare": lambda session: session.prepare(FEED),
    "trim": lambda session: session.trim(),
    "load": lambda _: open_session(),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("action", ACTIONS)
def test_ctrl_c_at_any_step(alive, timers, monkeypatch, action, is_warm):
    monkeypatch.setattr(_contexts.time, "sleep", lambda _: pytest.fail("a context stayed claimed"))
    for step in itertools.count():
        session = open_session()
        if is_warm:
            session.run(None, FEED)
        # A prompt keeps the latest exception, with all of its frames.
        kept = interrupted(lambda: ACTIONS[action](session), step)  # noqa: B023
        assert session.run(None, {"x": X + step})[0].tolist() == (2 * (X + step)).tolist()
        session.trim()
        has_ended = not kept
        del kept
        assert alive["contexts"] == 0, step
        session = None
        assert not +alive, step
        if has_ended:
            break
    assert step > 10
