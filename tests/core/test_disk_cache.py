"""The disk cache never serves wrong code, and its faults never reach the caller."""

import _thread
import errno
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cases import cpu_variant
from checkout import ROOT

from _numba_gelu_sum.core import disk_cache, process
from _numba_gelu_sum.cpu import compiler

CALL = """
    import sys, torch
    from numba_gelu_sum import gelu_sum

    print(gelu_sum(torch.full((2, 1), 8.0, device="{}")).item(), "numba" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_GELU_SUM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_processes_that_start_together_share_the_compiling(python, folder, device, tmp_path):
    log = tmp_path / "log"
    logged = f"\n    import logging; logging.basicConfig(filename={str(log)!r}, level='INFO')"
    with ThreadPoolExecutor(3) as pool:
        scripts = [logged + CALL.format(device) + "\n" * n for n in range(3)]
        assert {printed.split()[0] for printed in pool.map(python, scripts)} == {"16.0"}
    entry, *others = folder.iterdir()
    assert len(others) == (3 if device == "cpu" else 0)  # a CPU kernel has two loops and a fold
    assert log.read_text().count("INFO:numba_gelu_sum:compiled") == 1 + len(others)
    assert python(CALL.format(device)) == "16.0 False"
    entry.write_bytes(entry.read_bytes()[:-100])
    assert python(CALL.format(device)) == "16.0 True"


def test_a_home_that_cannot_be_written(python, tmp_path):
    (tmp_path / "file").touch()
    unset = dict.fromkeys(["NUMBA_GELU_SUM_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], "")
    assert python(CALL.format("cpu"), "-B", HOME=str(tmp_path / "file"), **unset) == "16.0 True"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    disk_cache.fetch("key", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.fetch("key", lambda: b"second") == b"second"
    assert disk_cache.fetch("key", lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_served(folder):
    disk_cache.fetch("one", lambda: b"one"), disk_cache.fetch("two", lambda: b"two")
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert [disk_cache.fetch(key, key.encode) for key in ("one", "two")] == [b"one", b"two"]


@pytest.mark.parametrize("change", [("_SOURCES", "edited"), ("_toolchain", lambda: "upgraded")])
def test_a_change_of_source_or_versions_misses(folder, monkeypatch, change):
    disk_cache.fetch("key", lambda: b"old")
    monkeypatch.setattr(disk_cache, *change)
    assert disk_cache.fetch("key", lambda: b"new") == b"new"


@pytest.mark.parametrize("name", ["blocks.py", "numba_gelu_sum.py"])
def test_an_edit_to_any_source_file_is_seen(monkeypatch, name):
    before, read = disk_cache._hash_sources(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == name))
    assert disk_cache._hash_sources() != before


def test_another_processor_misses(folder, monkeypatch):
    variant, (triple, _, features) = cpu_variant("reduce", "float32"), compiler.host()
    monkeypatch.setattr(compiler, "object_file", lambda variant: b"for this one")
    compiler._cached_object_file(variant)
    monkeypatch.setattr(compiler, "host", lambda: (triple, "another", features))
    monkeypatch.setattr(compiler, "object_file", lambda variant: b"for another")
    assert compiler._cached_object_file(variant) == b"for another"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert disk_cache.fetch("key", lambda: b"code") == b"code"
    assert not list(folder.iterdir())


def test_numbas_settings_are_part_of_the_key(folder, monkeypatch, tmp_path):
    def served(code):
        return disk_cache.fetch("key", lambda: code)

    assert served(b"usual") == b"usual"
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_OPT", "0")
        assert served(b"from a variable") == b"from a variable"
    with monkeypatch.context() as patch:
        (tmp_path / ".numba_config.yaml").write_text('opt: "0"')
        patch.chdir(tmp_path)
        assert served(b"from a file") == b"from a file"
    assert served(b"rebuilt") == b"usual"


@pytest.fixture
def builder(folder):
    """Another process, in the middle of building "key"."""
    script = "from _numba_gelu_sum.core.disk_cache import fetch; fetch('key', lambda: input('.'))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as other:
        assert other.stdout.read(1) == b"."
        yield other
        other.kill()


def test_a_builder_that_dies_blocks_nobody(builder, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PATIENCE", 3600)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(disk_cache.fetch, "key", lambda: b"ours")
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        builder.kill()
        assert waiting.result(60) == b"ours"
    assert len([*folder.iterdir()]) == 1


def test_a_builder_that_is_suspended_is_not_awaited_for_ever(builder, monkeypatch):
    builder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(disk_cache, "_PATIENCE", 0.2)
    assert disk_cache.fetch("key", lambda: b"ours") == b"ours"


def test_ctrl_c_ends_the_wait_and_leaves_the_lock(builder, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PATIENCE", 20)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    handler, built = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), process.uninterrupted(), process.uninterrupted():
            disk_cache.fetch("key", lambda: built.append(1) or b"ours")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not built and [path.suffix for path in folder.iterdir()] == [".lock"]


def test_a_thread_like_autograds_does_not_wait(builder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PATIENCE", 3600)
    fetched = queue.SimpleQueue()
    _thread.start_new_thread(lambda: fetched.put(disk_cache.fetch("key", lambda: b"ours")), ())
    assert fetched.get(timeout=60) == b"ours"


@pytest.mark.parametrize("name", ["NUMBA_GELU_SUM_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path, name):
    for variable in ("NUMBA_GELU_SUM_CACHE_DIR", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(name, "~/k")
    monkeypatch.chdir(tmp_path)
    disk_cache.fetch("key", lambda: b"code")
    (entry,) = tmp_path.rglob("gelu-sum-*")
    assert entry.is_relative_to(tmp_path / "home" / "k")


def test_a_build_that_fails_leaves_nothing_behind(folder):
    with pytest.raises(ZeroDivisionError):
        disk_cache.fetch("key", lambda: 1 / 0)
    assert not [*folder.iterdir()]


def age(folder, days):
    then = time.time() - days * 24 * 60 * 60
    for path in folder.iterdir():
        os.utime(path, (then, then), follow_symlinks=False)


def as_release(release, monkeypatch, key, code=b"new"):
    """As in a new process, which looks for old entries when it first builds."""
    monkeypatch.setattr(disk_cache, "_SOURCES", release)
    disk_cache._remove_unused.cache_clear()
    return disk_cache.fetch(key, lambda: code)


@pytest.mark.parametrize(("days", "unused"), [(29, b"old"), (31, b"new")])
def test_only_long_unused_entries_of_other_releases_go(folder, monkeypatch, days, unused):
    for release, key in [("1", "used"), ("1", "unused"), ("2", "unused")]:
        as_release(release, monkeypatch, key, b"old")
    age(folder, days)
    as_release("1", monkeypatch, "used")
    as_release("2", monkeypatch, "another")
    assert as_release("2", monkeypatch, "unused") == b"old"
    assert as_release("1", monkeypatch, "used") == b"old"
    assert as_release("1", monkeypatch, "unused") == unused


def test_of_old_files_only_ours_go(folder, monkeypatch):
    as_release("1", monkeypatch, "key")
    (entry,) = folder.iterdir()
    for suffix in (".lock", f".{'0' * 32}"):  # what a killed process leaves
        entry.with_suffix(suffix).touch()
    ours = set(folder.iterdir())
    for name in ("notes.txt", "b" * 64, f"{entry.name}.backup", "gelu-sum-results"):
        (folder / name).write_bytes(b"somebody else's" * 9)
    (folder / ("c" * 64)).mkdir()
    (folder / ("c" * 64) / entry.name).touch()
    (folder / f"gelu-sum-{'d' * 16}-{'d' * 48}").symlink_to(folder / "notes.txt")
    foreign = set(folder.rglob("*")) - ours
    age(folder, 400)
    as_release("2", monkeypatch, "key")
    left = set(folder.rglob("*"))
    assert foreign < left and not ours & left
