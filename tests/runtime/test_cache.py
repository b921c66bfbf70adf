import pytest

from ninjaless.runtime import cache
from tests.processes import output_of, start_python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "the cache"))
    return tmp_path / "the cache"


def test_builds_once_for_each_key():
    assert cache.cached("a", lambda: b"first") == b"first"
    assert cache.cached("a", lambda: b"second") == b"first"
    assert cache.cached("b", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_rebuilds_a_damaged_entry(folder, damage):
    cache.cached("key", lambda: b"content")
    (entry,) = (path for path in (folder / "kernels").iterdir() if not path.suffix)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached("key", lambda: b"again") == b"rebuilt"


def test_works_where_nothing_can_be_written(folder):
    folder.write_text("a file, where the folder should be")
    assert cache.cached("key", lambda: b"content") == b"content"


def test_a_failed_build_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        cache.cached("key", lambda: 1 / 0)
    assert cache.cached("key", lambda: b"content") == b"content"


def test_one_of_eight_processes_builds():
    code = """
        import os, time
        from ninjaless.runtime.cache import cached
        print(cached("key", lambda: time.sleep(0.5) or str(os.getpid()).encode()).decode())
    """
    processes = [start_python(code) for _ in range(8)]
    assert len({output_of(process) for process in processes}) == 1
