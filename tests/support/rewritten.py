"""A model's results on the reference, after the passes have rewritten it."""

from pathlib import Path

import numpy as np
from harness import AnyModel, Arrays, Device, feeds_of, made, serialized

# The cards on which quantized products take bytes, and fall back to floats.
ROUTES = {"bytes": ("90",), "floats": ("80", "mma")}


def after_passes(
    cpu: Device,
    model: AnyModel,
    like: Arrays,
    folder: Path,
    *card: str,
    inputs: Arrays | None = None,
) -> Arrays:
    """`like` has the types and shapes of the outputs. See passes/after_passes.c for `card`."""
    files = [folder / name for name in ("model", "inputs", "outputs")]
    files[0].write_bytes(serialized(model))
    files[1].write_bytes(b"".join(array.tobytes() for array in feeds_of(model, inputs).values()))
    assert cpu.execute(made("build/after_passes"), *files, *card).returncode == 0, cpu.log
    with open(files[2], "rb") as file:
        outputs = {
            name: np.frombuffer(file.read(x.nbytes), x.dtype).reshape(x.shape)
            for name, x in like.items()
        }
        assert not file.read()
    return outputs
