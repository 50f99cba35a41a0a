"""Put a model's weights on many GPU nodes in the time of one copy."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from rdmap2p import _compiled  # noqa: F401
from rdmap2p._errors import (
    AuthenticationError,
    Error,
    InputError,
    JoinError,
    LeaderLost,
    MismatchError,
    Timeout,
    TransferError,
)
from rdmap2p._report import LinkReport, NodeReport, Report

if TYPE_CHECKING:
    from rdmap2p.weights.gate import gate_forward

__version__ = "0.1.0"

# Imported on first use, because a worker's start-up is part of scale-out time.
_LAZY: dict[str, str] = {
    "gate_forward": "rdmap2p.weights.gate",
}

__all__ = [
    "AuthenticationError",
    "Error",
    "InputError",
    "JoinError",
    "LeaderLost",
    "LinkReport",
    "MismatchError",
    "NodeReport",
    "Report",
    "Timeout",
    "TransferError",
    "gate_forward",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rdmap2p' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
