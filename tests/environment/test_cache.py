"""The disk cache: private, bounded, and no worse than a miss whatever happens to the disk."""

import os
import re
import shutil
import signal
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import SANITIZED, Model, assert_close, made, oracle

MIB = 1 << 20
# With its checksum, a record of this size takes 64 KiB.
SIXTEENTH_OF_A_MIB = MIB // 16 - 8
ANOTHER_USER = 54321


class Cache:
    """Each call is a process of its own, which checks the bytes of whatever it reads."""

    def __init__(self, folder):
        self.folder = folder
        self.log = ""

    def call(self, verb, keys, size=1000, status=0, under=(), **environment):
        command = [*under, made("build/cache_calls"), verb, keys[0], len(keys), size]
        variables = {**SANITIZED, "FASTINFER_CACHE_DIR": self.folder, **environment}
        process = subprocess.run(
            list(map(str, command)),
            env={name: str(value) for name, value in variables.items() if value is not None},
            capture_output=True,
            text=True,
            umask=0,
        )
        assert process.returncode == status, process.stdout + process.stderr
        self.log = process.stdout
        return process.stdout

    def write(self, keys, *size, **options):
        """Returns the files that are new."""
        before = self.files()
        self.call("write", keys, *size, **options)
        return self.files() - before

    def hits(self, keys, *size, **options):
        log = self.call("read", keys, *size, **options)
        return [int(key) for key in re.findall(r"^hit (\d+)", log, re.M)]

    def files(self):
        return set(self.folder.glob("*"))

    def size(self):
        return sum(path.stat().st_size for path in self.files())


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "caches/fastinfer")


def age(path, hours):
    then = time.time() - 3600 * hours
    os.utime(path, (then, then), follow_symlinks=False)


# ---- Its place ----


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"XDG_CACHE_HOME": "{}/xdg"}, "xdg/fastinfer"),
        ({"XDG_CACHE_HOME": "relative"}, ".cache/fastinfer"),
        ({}, ".cache/fastinfer"),
    ],
)
def test_default_folder(tmp_path, monkeypatch, variables, folder):
    monkeypatch.chdir(tmp_path)
    variables = {name: value.format(tmp_path) for name, value in variables.items()}
    assert Cache(tmp_path / folder).write([1], FASTINFER_CACHE_DIR=None, HOME=tmp_path, **variables)


def test_an_empty_name_turns_it_off(cache, tmp_path):
    cache.write([1], FASTINFER_CACHE_DIR="", HOME=tmp_path)
    assert not list(tmp_path.iterdir())


# ---- Privacy ----


def test_folders_and_files_are_private_whatever_the_umask(cache):
    (entry,) = cache.write([1])
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, ANOTHER_USER, -1)


exposures = pytest.mark.parametrize(
    ("expose", "reason"),
    [
        (lambda path: path.chmod(0o770), "other users can write to it"),
        (lambda path: path.chmod(0o707), "other users can write to it"),
        (give_away, "another user owns it"),
    ],
    ids=["group", "everyone", "owner"],
)


def share(cache, mode=0o775):
    """Lets others write to the folder, and returns where the entries then go."""
    cache.folder.mkdir(parents=True, exist_ok=True)
    cache.folder.chmod(mode)
    return cache.folder / f"fastinfer-{os.geteuid()}"


def test_another_users_folder_is_left_alone_and_logged_once(cache):
    cache.write([1, 2])
    give_away(cache.folder)
    assert cache.hits([1, 2]) == []
    assert cache.log.count(f"not using the cache in {cache.folder}: another user owns it") == 1
    assert not cache.write([3])


@pytest.mark.parametrize("mode", [0o775, 0o707, 0o1777], ids=oct)
def test_a_shared_folder_gets_a_private_one_inside(cache, mode):
    cache.write([1])
    own = share(cache, mode)
    assert cache.write([2]) == {own}
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert cache.hits([1, 2]) == [2]


def test_a_shared_folder_may_be_another_users(cache):
    share(cache)
    give_away(cache.folder)
    cache.write([1])
    assert cache.hits([1]) == [1]


@exposures
def test_an_exposed_inner_folder_is_left_alone_and_logged_once(cache, expose, reason):
    own = share(cache)
    cache.write([1, 2])
    expose(own)
    assert cache.hits([1, 2]) == []
    assert cache.log.count(f"not using the cache in {own}: {reason}") == 1
    cache.write([3])
    assert len(list(own.iterdir())) == 2


def test_an_inner_folder_may_not_be_a_link(cache, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir(0o700)
    share(cache).symlink_to(elsewhere)
    cache.write([1])
    assert "it is a link or a file" in cache.log and not list(elsewhere.iterdir())


def test_a_folder_that_is_exposed_just_before_a_read_is_refused(cache):
    (entry,) = cache.write([1])
    assert cache.hits([1], DISK="exposed") == []
    assert f"not using {entry}: its folder is not private" in cache.log


@exposures
def test_an_exposed_entry_is_logged_and_replaced(cache, expose, reason):
    (entry,) = cache.write([1])
    cache.write([2])
    expose(entry)
    assert cache.hits([1, 2]) == [2]
    assert f"not using {entry}: {reason}" in cache.log
    cache.write([1])
    assert cache.hits([1, 2]) == [1, 2]


def test_a_folder_that_others_can_only_read_is_trusted(cache):
    cache.write([1])
    cache.folder.chmod(0o755)
    assert cache.hits([1]) == [1]


# ---- Its size ----


@pytest.mark.parametrize("keys_in_each_process", [3, 48])
def test_it_stays_within_its_limit(cache, keys_in_each_process):
    for first in range(0, 48, keys_in_each_process):
        keys = range(first, first + keys_in_each_process)
        cache.write(keys, SIXTEENTH_OF_A_MIB, FASTINFER_CACHE_MIB=1)
        assert cache.size() <= MIB
    assert cache.size() > MIB * 3 // 4


def test_the_least_recently_used_go_first(cache):
    for key in range(4):
        (entry,) = cache.write([key], MIB // 4 - 8)
        age(entry, hours=10 - key)
    assert cache.hits([0], MIB // 4 - 8) == [0]
    cache.write([4], MIB // 4 - 8, FASTINFER_CACHE_MIB=1)
    assert cache.hits(range(5), MIB // 4 - 8) == [0, 2, 3, 4]


def test_an_entry_over_the_limit_evicts_nothing(cache):
    cache.write([1])
    assert not cache.write([2], 2 * MIB, FASTINFER_CACHE_MIB=1)
    assert "larger than FASTINFER_CACHE_MIB allows" in cache.log
    assert cache.hits([1]) == [1]


@pytest.mark.parametrize(("limit", "is_ignored"), [("1G", True), ("-1", True), ("9" * 30, False)])
def test_odd_limits(cache, limit, is_ignored):
    assert cache.write([1], FASTINFER_CACHE_MIB=limit)
    assert (f"ignoring FASTINFER_CACHE_MIB={limit}" in cache.log) == is_ignored


def test_sweeping_takes_a_constant_time_for_each_write(cache):
    """The cache holds 512 of these, and a sweep at each write would list hundreds each time."""
    cache.write(range(2000), FASTINFER_CACHE_MIB=2)
    assert 400 < len(cache.files()) <= 512
    assert int(cache.log.split()[-1]) < 10 * 2000


def test_it_deletes_only_its_own_files(cache, tmp_path):
    (entry,) = cache.write([0])
    digits, suffix = entry.stem, entry.suffix
    names = ["model.onnx", digits, f"{digits}.cubin", f"notes{suffix}", f"0{entry.name}"]
    names += [f"{entry.name}{ending}" for ending in (".bak", ".1", ".tar.gz", "s")]
    others = [cache.folder / name for name in names]
    for path in [*others, tmp_path / "target"]:
        path.write_bytes(bytes(MIB))
    others += [cache.folder / f"{digit * 16}{suffix}" for digit in "12"]
    others[-2].symlink_to(tmp_path / "target")
    others[-1].mkdir()
    for path in [entry, *others]:
        age(path, hours=100)
    written = cache.write(range(1, 33), SIXTEENTH_OF_A_MIB, FASTINFER_CACHE_MIB=1)
    assert len(written) >= 14  # so the others were not counted either
    assert cache.files() - written == set(others)


# ---- Accidents ----


def test_a_kill_in_mid_write_leaves_the_old_entry_and_a_draft_that_is_swept(cache):
    (entry,) = cache.write([1])
    (draft,) = cache.write([1], DISK="fatal", status=-signal.SIGKILL)
    assert 0 < draft.stat().st_size < entry.stat().st_size
    assert cache.hits([1]) == [1]
    cache.write([2])
    assert draft.exists()  # its writer might be alive
    age(draft, hours=2)
    age(entry, hours=2)
    cache.write([3])
    assert entry.exists() and not draft.exists()


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"DISK": "full"}, "No space left on device"),
        ({"DISK": "read-only"}, "Read-only file system"),
        ({"under": [shutil.which("prlimit"), "--fsize=600"]}, "File too large"),
    ],
    ids=["full", "read-only", "file size limit"],
)
def test_a_disk_that_cannot_be_written_is_logged_and_still_read(cache, trouble, reason):
    cache.write([1])
    assert not cache.write([1, 2], **trouble)
    assert cache.log.count(reason) == 2
    assert cache.hits([1, 2], **trouble) == [1]


def replace_with_a_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "emptied": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: os.truncate(path, 500),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "bit flipped": lambda path, _: path.write_bytes(b"\0" + path.read_bytes()[1:]),
    "another key's": lambda path, other: shutil.copy(other, path),
    "a pipe": replace_with_a_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_mended(cache, damage):
    (entry,), (other,) = cache.write([1]), cache.write([2])
    DAMAGE[damage](entry, other)
    assert cache.hits([1, 2]) == [2]
    assert f"not using {entry}" in cache.log
    cache.write([1])
    assert cache.hits([1, 2]) == [1, 2]


def test_processes_may_write_sweep_and_read_at_once(cache):
    keys, size, writers = range(200), 30_000, 4
    cache.write(keys, size, FASTINFER_CACHE_MIB=2)
    with ThreadPoolExecutor(2 * writers) as pool:
        verbs = ["write", "read", "read"] * 2 * writers
        logs = "".join(pool.map(lambda v: cache.call(v, keys, size, FASTINFER_CACHE_MIB=2), verbs))
    assert "hit" in logs and "damaged" not in logs
    assert {path.suffix for path in cache.files()} == {".fastinfer-cache"}
    assert len(cache.hits(keys, size)) == len(cache.files())
    assert cache.size() <= 2 * MIB * (7 + 2 * writers) / 8


# ---- In a run ----


def test_a_run_compiles_again_what_it_cannot_trust(emulator, cache):
    model = Model()
    model.output(model.node("Neg", model.input(np.float32([1, -2]))))

    def compiles():
        outputs = emulator.run(model, "--verbose", FASTINFER_CACHE_DIR=cache.folder)
        assert_close(outputs, oracle(model))
        return "fastinfer: compiled " in emulator.log

    assert compiles() and not compiles()
    own = share(cache)
    assert compiles() and not compiles()
    own.chmod(0o777)
    assert compiles()
    assert "other users can write to it" in emulator.log
