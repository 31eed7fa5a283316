"""What the caches on disk share."""

import os
import random

import pytest

from mmground.utils.cache import checksum, evict, mark_used


def test_the_checksum_is_the_crc_32_of_all_blocks():
    assert checksum([b"1234", b"", b"56789"]) == "cbf43926"  # the standard's check value


@pytest.mark.parametrize("seed", range(20))
def test_eviction_keeps_the_most_recent_entries_that_fit_and_those_in_use(seed, tmp_path):
    draw = random.Random(seed)
    sizes = [draw.randrange(1, 50) for _ in range(8)]
    entries = [tmp_path / f"{draw.random()}" for _ in sizes]  # the oldest first
    for age, (entry, size) in enumerate(zip(entries, sizes, strict=True)):
        if is_folder := draw.random() < 0.5:
            entry.mkdir()
        (entry / "file" if is_folder else entry).write_bytes(bytes(size))
        os.utime(entry, (age, age))
    capacity, in_use_since = draw.randrange(250), draw.randrange(10)
    excess = evict([*tmp_path.iterdir(), tmp_path / "gone"], capacity, in_use_since)
    first = min(in_use_since, next(start for start in range(9) if sum(sizes[start:]) <= capacity))
    assert set(tmp_path.iterdir()) == set(entries[first:])
    assert excess == max(sum(sizes[first:]) - capacity, 0)


def test_a_used_entry_is_evicted_last(tmp_path):
    for age, name in enumerate("ab"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (age, age))
    mark_used(tmp_path / "a")
    evict(tmp_path.iterdir(), 10)
    assert os.listdir(tmp_path) == ["a"]
