"""A short run of each fuzzer, the same every time. `make fuzz` runs them at length."""

import re
import subprocess

import pytest
from fuzz.seeds import write_seeds
from harness import BUILD, made

# How many inputs each tries, and which of its seeds it takes: every how many.
RUNS = {"onnx_mini": (3000, 1), "import": (2000, 4), "engine": (1500, 1), "npy": (10000, 1)}


@pytest.mark.parametrize("name", RUNS)
def test_a_short_run_finds_nothing(name, tmp_path):
    made("fuzzers-if-possible")
    fuzzer = BUILD / "fuzz/O0" / name
    if not fuzzer.exists():
        pytest.skip("needs clang and its libFuzzer runtime (Debian: clang, libclang-rt-dev)")
    runs, stride = RUNS[name]
    seeds = write_seeds(name, tmp_path / "seeds")[::stride]
    (tmp_path / "list").write_text(",".join(map(str, seeds)))
    flags = ["-seed=1", f"-runs={runs}", "-seed_inputs=@list", "-max_len=4096", "-timeout=60"]
    flags += ["-entropic=0", "-mutate_depth=2", "-close_fd_mask=2"]
    process = subprocess.run(
        [fuzzer, *flags], cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, f"in {tmp_path}:\n{process.stderr[-6000:]}"
    # Mutants that were all turned away at the door would find nothing either.
    first, last = map(int, re.findall(r"(?:INITED|DONE) +cov: (\d+)", process.stderr))
    assert last > first
