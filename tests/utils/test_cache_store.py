import os
from pathlib import Path

import psutil

from audiotrain.utils.cache_store import DAMAGED, MISSING, Store, key_of, locked

KEYS = [key_of("first"), key_of("second")]


def filled_store(folder):
    store = Store(folder)
    with store.appending() as put:
        put({KEYS[0]: b"one", KEYS[1]: b"two"})
    return store


def test_a_damaged_entry_is_told_from_a_missing_one_and_a_rebuilt_one_wins(tmp_path):
    store = filled_store(tmp_path)
    (data,) = tmp_path.glob("*.data")
    data.write_bytes(b"onetw!")
    assert store.locate([*KEYS, key_of("third")])["shard"].tolist() == [0, DAMAGED, MISSING]

    with store.appending() as put:
        put({KEYS[1]: b"again"})
    assert [bytes(store.read(place)) for place in store.locate(KEYS)] == [b"one", b"again"]


def test_a_record_cut_short_by_a_kill_costs_only_its_entry(tmp_path):
    store = filled_store(tmp_path)
    (index,) = tmp_path.glob("*.index")
    os.truncate(index, index.stat().st_size - 1)
    assert store.locate(KEYS)["shard"].tolist() == [0, MISSING]


def test_the_cache_is_cleared_where_an_open_file_cannot_be_deleted(cli, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, **options):
        if str(path.resolve()) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, **options)

    part = Path("cache/v1/audit")
    with locked(part), locked(part, slot=1):
        filled_store(part)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    cli("cache", "clear", "--path", "cache")
    assert not part.exists()
