"""The disk cache never serves wrong code, and its faults never reach the caller."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cases import cpu_variant

from _numba_gelu_sum.core import disk_cache
from _numba_gelu_sum.cpu import compiler, processor

CALL = """
    import sys, torch
    from numba_gelu_sum import gelu_sum

    print(gelu_sum(torch.full((2, 1), 8.0, device="{}")).item(), "numba" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_GELU_SUM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_processes_race_to_fill_it_and_the_next_compiles_nothing(python, folder, device):
    with ThreadPoolExecutor(3) as pool:
        scripts = [CALL.format(device) + "\n" * n for n in range(3)]
        assert {printed.split()[0] for printed in pool.map(python, scripts)} == {"16.0"}
    entry, *others = folder.iterdir()
    assert len(others) == (2 if device == "cpu" else 0)  # a CPU kernel has two loops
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


def test_the_processor_is_part_of_the_key(monkeypatch):
    keys = []
    fetch = disk_cache.fetch
    monkeypatch.setattr(
        disk_cache, "fetch", lambda key, build: keys.append(key) or fetch(key, build)
    )
    compiler._link(cpu_variant("reduce", "float32"))
    assert repr(processor.host()) in repr(keys)


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert disk_cache.fetch("key", lambda: b"code") == b"code"
    assert not list(folder.iterdir())


def test_numbas_settings_are_part_of_the_key_however_they_are_made(folder, monkeypatch, tmp_path):
    from numba import config

    def served(code):
        return disk_cache.fetch("key", lambda: code)

    assert served(b"usual") == b"usual"
    with monkeypatch.context() as patch:
        patch.setattr(config, "OPT", 0)
        assert served(b"assigned") == b"assigned"
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_OPT", "0")
        assert served(b"from a variable") == b"from a variable"
    with monkeypatch.context() as patch:
        (tmp_path / ".numba_config.yaml").write_text('opt: "0"')
        patch.chdir(tmp_path)
        assert served(b"from a file") == b"from a file"
    assert served(b"rebuilt") == b"usual"
