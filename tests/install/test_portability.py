"""Pythons that are built for an old glibc, as conda's are, lack the newer system calls."""

import re
from pathlib import Path

import rdmap2p

_NEWER = re.compile(
    r"\b(os|signal|fcntl)\.(memfd_create|copy_file_range|getrandom|pidfd_\w+|statx"
    r"|(MFD|GRND|RWF|F_SEAL|F_OFD)_\w+|F_\w+_SEALS)\b"
)


def test_the_package_does_without_them():
    sources = list(Path(rdmap2p.__file__).parent.rglob("*.py"))
    uses = [(path.name, use[0]) for path in sources for use in _NEWER.finditer(path.read_text())]
    assert sources and uses == []
