"""Checks of the public calls' arguments, so that a wrong type is an InputError that names it."""

from __future__ import annotations

import math
import numbers
import os
import reprlib

from rdmap2p._errors import InputError

FOREVER = 1e7  # Seconds. Locks and queues refuse much more.


def wrong(name: str, value: object, advice: str) -> InputError:
    return InputError(f"{name} is {reprlib.repr(value)}; {advice}")


def as_timeout(value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise wrong("timeout", value, "give a number of seconds")
    return min(max(float(value), 0.0), FOREVER)


def as_text(name: str, value: object) -> str:
    """A string or a path, which the system can take."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise wrong(name, value, "give a string")
    if "\0" in text:
        raise wrong(name, value, "remove its NUL character")
    return text


def as_optional_text(name: str, value: object) -> str | None:
    return None if value is None else as_text(name, value)
