"""Sessions of ONNX Runtime's own that run on the provider."""

import contextlib
from pathlib import Path

import fastinfer
import onnxruntime as ort
from harness import serialized

RECORD_DIVISION = "session.record_ep_graph_assignment_info"


@contextlib.contextmanager
def patched(place, precision="exact", **options):
    fastinfer.patch_onnxruntime(place, precision, **{"tuning": False, **options})
    try:
        yield
    finally:
        fastinfer.unpatch_onnxruntime()


def session_options(**entries):
    """The entries are those whose names start with `ep.`, without that."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry(RECORD_DIVISION, "1")
    for name, value in entries.items():
        options.add_session_config_entry(f"ep.{name}", str(value))
    return options


def open_session(place, model, settings=None, **options):
    source = model if isinstance(model, Path) else serialized(model)
    with patched(place, **options):
        return ort.InferenceSession(source, settings or session_options())


def division(session):
    """The operators of each of our partitions, and those that are left to ONNX Runtime."""
    ours, theirs = [], []
    for part in session.get_provider_graph_assignment_info():
        operators = sorted(node.op_type for node in part.get_nodes())
        if part.ep_name.startswith("Fastinfer"):
            ours.append(operators)
        else:
            theirs += operators
    return sorted(ours), sorted(theirs)


def outputs_of(session, feed):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))
