"""Files where and as people keep them. The forms of .npy are in test_cli.py."""

import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from command_line import read_json, succeed
from harness import Model, assert_close, made, oracle, serialized
from runtime.test_engines import Kind, product, sections_of


def save_with_weights(folder, name, location):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    external = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(product().proto(), folder / name, **external)
    return folder / name


@pytest.mark.parametrize("folder", ["", "onnx"])
def test_a_model_in_the_hugging_face_cache(cpu, tmp_path, monkeypatch, folder):
    """Each file of a snapshot is a relative link to a blob, and the cache may itself be a link."""
    repository = tmp_path / "disk/models--someone--something"
    snapshot = repository / "snapshots/0123abcd" / folder
    save_with_weights(snapshot, "model.onnx", "model.onnx_data")
    (repository / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(repository / f"blobs/{number:064x}")
        path.symlink_to(f"{'../' * (3 if folder else 2)}blobs/{number:064x}")
    (tmp_path / "hub").symlink_to("disk")
    linked = tmp_path / "hub" / snapshot.relative_to(tmp_path / "disk") / "model.onnx"
    monkeypatch.chdir(snapshot)
    for path in (linked, linked.relative_to(linked.parent)):
        assert_close(cpu.run(path, inputs=product().feeds), oracle(product()))


def test_paths_with_spaces_and_accents(device, tmp_path):
    home = tmp_path / "Zoë's modèles 模型 (100%s)"
    model = save_with_weights(home, "résumé v2.onnx", "poids lourds/données é.bin")
    np.save(home / "entrée 1.npy", product().feeds["x"])
    engine, report = home / "moteur à jour.engine", home / "détails 1.json"
    flags = [f"--loadInputs=x:{home / 'entrée 1.npy'}", "--noTuning", "--noTF32"]
    flags += ["--device=cpu"] * (device.kind == "cpu")
    succeed(device, "run", model, *flags, "--dumpOutput", f"--saveEngine={engine}")
    shutil.rmtree(home / "poids lourds")
    succeed(device, "run", engine, *flags, f"--outputDir={home / 'résultats du jour'}")
    assert_close(np.load(home / "résultats du jour/y.npy"), oracle(product())["y"])
    succeed(device, "inspect", engine, f"--exportLayerInfo={report}")
    assert read_json(report)


@pytest.fixture
def comma_locale(tmp_path):
    """The variables that select it. It is built here, since few machines have one installed."""
    if not shutil.which("localedef"):
        pytest.skip("needs localedef")
    characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "ascii").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
    rules = 'decimal_point "<U002C>"\nthousands_sep "<U002E>"\ngrouping 3'
    (tmp_path / "source").write_text(f"LC_NUMERIC\n{rules}\nEND LC_NUMERIC\n")
    # It complains of the categories that are left out, and writes the locale all the same.
    command = ["localedef", "--force", "-f", "./ascii", "-i", "./source", "./comma"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    return {"LOCPATH": tmp_path, "LC_ALL": "", "LC_NUMERIC": "comma"}


def test_a_decimal_comma_in_the_host_changes_nothing(emulator, comma_locale, tmp_path):
    model = Model()
    x = model.node("MatMul", model.input(np.ones((4, 16), np.float32)), np.ones((16, 8), "f"))
    model.output(model.node("HardSigmoid", x, alpha=2**-5, beta=0.25))
    (tmp_path / "model.onnx").write_bytes(serialized(model))
    tuning = tmp_path / "tuning"
    tuning.touch()

    def printed(**environment):
        arguments = made("build/locale_host"), tmp_path / "model.onnx", tuning
        process = emulator.execute(
            *arguments, FASTINFER_CACHE_DIR=tmp_path / "cache", **environment
        )
        assert process.returncode == 0, emulator.log
        return process.stdout

    tuned = printed(**comma_locale)
    assert tuned.startswith(",\nresult 750\n")
    assert re.search(r"^candidate \S+ [1-9]", tuned, re.MULTILINE)
    records = [section.data for section in sections_of(tuning) if section.kind == Kind.TUNING]
    assert records and not any(b"," in record for record in records)
    assert printed(LC_ALL="C") == "." + tuned[1:]
