"""NVIDIA's wheels, from the `cuda` extra or from PyTorch, which lie on no library path."""

import importlib.util
import os

VARIABLE = "FASTINFER_CUDA_PATH"


def offer_to_library() -> None:
    """Adds their folders after the user's own. The library picks what suits the driver."""
    wheels = importlib.util.find_spec("nvidia")
    if wheels and wheels.submodule_search_locations:
        folders = [
            os.environ.get(VARIABLE),
            *map(os.path.abspath, wheels.submodule_search_locations),
        ]
        # Only C sees this, so os.environ goes on saying what the user set.
        os.putenv(VARIABLE, os.pathsep.join(filter(None, folders)))
