import random

import pytest

from rdmap2p import _core


def bit_by_bit(data, crc=0):
    crc ^= 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def agreed(data, earlier=0):
    """The checksum, which every kernel that this CPU runs must give."""
    results = _core.crc32c_by_kernel(data, earlier)
    assert len(set(results.values())) == 1, (len(data), results)
    return results["table"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", 0),
        (b"123456789", 0xE3069283),
        (bytes(32), 0x8A9136AA),  # these three are from RFC 3720
        (b"\xff" * 32, 0x62A8AB43),
        (bytes(range(32)), 0x46DD794E),
    ],
)
def test_published_vectors(data, expected):
    assert agreed(data) == expected


def test_kernels_follow_the_definition():
    data = random.Random(1).randbytes(9001)
    assert agreed(data, 0xDEADBEEF) == bit_by_bit(data, 0xDEADBEEF)


def test_kernels_agree_at_every_length_and_alignment():
    rng = random.Random(2)
    data = memoryview(rng.randbytes(1 << 20))
    for length in [*range(1200), *range(4000, 4100), len(data) - 64]:
        for start in rng.sample(range(64), 8):
            agreed(data[start : start + length], rng.getrandbits(32))


def test_checksums_continue_and_combine():
    rng = random.Random(3)
    data = rng.randbytes(100_000)
    for cut in [0, len(data), *rng.sample(range(len(data)), 20)]:
        first, second = agreed(data[:cut]), agreed(data[cut:])
        assert agreed(data[cut:], first) == agreed(data)
        assert _core.crc32c_combine(first, second, len(data) - cut) == agreed(data)


def test_combining_takes_lengths_beyond_32_bits():
    stepwise = 0x12345678
    for _ in range(8):
        stepwise = _core.crc32c_combine(stepwise, 0, 1 << 30)
    assert _core.crc32c_combine(0x12345678, 0, 8 << 30) == stepwise
