import os
import random

import numpy as np
import pytest

from rdmap2p import _core


def host(array):
    return (_core.HOST, array.ctypes.data, array.nbytes, 0)


def file_region(path, writable=False, size=None):
    with open(path, "r+b" if writable else "rb") as file:
        segment = (_core.FILE, 0, size or path.stat().st_size, file.fileno())
        return _core.Region([segment], writable, {file.fileno(): str(path)})


def test_memory_and_files_form_one_range(tmp_path):
    rng = random.Random(1)
    arrays = [np.zeros(size, np.uint8) for size in (1, 0, 70_000, 13)]
    path = tmp_path / "file"
    path.write_bytes(bytes(600_100))
    with open(path, "r+b") as file:
        in_file = (_core.FILE, 100, 600_000, file.fileno())
        region = _core.Region([*map(host, arrays[:3]), in_file, host(arrays[3])], True)
    model = bytearray(region.size)
    for _ in range(30):
        start, stop = sorted(rng.sample(range(region.size + 1), 2))
        model[start:stop] = rng.randbytes(stop - start)
        region.write(start, model[start:stop])
        start, stop = sorted(rng.sample(range(region.size + 1), 2))
        assert region.read(start, stop - start) == model[start:stop]
        expected = _core.crc32c_by_kernel(model[start:stop])["table"]
        assert region.checksum(start, stop - start) == expected
    assert b"".join([*arrays[:3], path.read_bytes()[100:], arrays[3]]) == model


def test_an_empty_region_has_one_empty_range():
    region = _core.Region([], True)
    assert (region.size, region.read(0, 0), region.checksum(0, 0)) == (0, b"", 0)


@pytest.mark.parametrize(("offset", "length"), [(0, 9), (9, 0), (2**64 - 1, 2), (1, 2**64 - 1)])
def test_ranges_outside_are_refused(offset, length):
    array = np.zeros(8, np.uint8)
    region = _core.Region([host(array)], True)
    for call in (region.read, region.checksum):
        with pytest.raises(IndexError):
            call(offset, length)


def test_a_read_only_region_is_never_written():
    array = np.zeros(8, np.uint8)
    with pytest.raises(_core.StorageError, match="read-only"):
        _core.Region([host(array)], False).write(0, b"x")
    assert not array.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.truncate(path, 10),
        lambda path: os.truncate(path, 2000),
        lambda path: os.utime(path, ns=(0, path.stat().st_mtime_ns + 1)),
    ],
    ids=["shrinks", "grows", "rewritten"],
)
def test_a_source_file_that_changes_is_named(tmp_path, change):
    path = tmp_path / "model.bin"
    path.write_bytes(bytes(1000))
    region = file_region(path)
    assert region.read(0, 100) == bytes(100)
    change(path)
    for call in (region.read, region.checksum):
        with pytest.raises(_core.StorageError, match=r"model\.bin changed"):
            call(0, 100)


def test_a_full_disk_is_named():
    with pytest.raises(_core.StorageError, match="cannot write /dev/full: No space left"):
        file_region("/dev/full", writable=True, size=10).write(0, b"0123456789")
