"""Reading text files as editors, Windows and spreadsheets save them."""

from __future__ import annotations

import codecs
import os
import re

from rdmap2p._errors import InputError

_LIMIT = 16 << 20
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[:2].count(0) == 1:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a small text file, without line ends, byte-order marks or no-break spaces."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LIMIT + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    text = _decode(data)
    if len(data) > _LIMIT or "\0" in text:
        raise InputError(f"{path} is not a small text file; check the path")
    return re.split("\r*\n|\r", _INVISIBLE.sub("", text).replace("\xa0", " "))
