"""Sizes as people write and read them."""

from __future__ import annotations

import re
from fractions import Fraction

from rdmap2p._errors import InputError

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGTP])(I?B|I)?|B)?", re.ASCII)


def parse_size(text: str | int) -> int:
    """Bytes in `4096`, `26GB` (powers of 1000), or `1.5GiB` and `64M` (powers of 1024)."""
    match = _SIZE.fullmatch(str(text).strip().upper())
    if not match:
        raise InputError(f"{text!r} is not a size; write it like 4096, 512KiB, 1.5GiB or 26GB")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "B" else 1024
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def format_size(size: float) -> str:
    """`size` bytes in binary units, such as `1.5 GiB`."""
    unit = "B"
    for prefix in _PREFIXES:
        if abs(size) < 1024:
            break
        size /= 1024
        unit = f"{prefix}iB"
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
