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
    from rdmap2p.cluster.api import Cluster
    from rdmap2p.cluster.attach import attach
    from rdmap2p.group.api import join, lead
    from rdmap2p.group.holding import Offer
    from rdmap2p.group.node import Node
    from rdmap2p.group.pull import Pull
    from rdmap2p.group.reads import Registration, RemoteBuffer
    from rdmap2p.weights.gate import gate_forward

__version__ = "0.1.0"

# Imported on first use, because a worker's start-up is part of scale-out time.
_LAZY: dict[str, str] = {
    "join": "rdmap2p.group.api",
    "lead": "rdmap2p.group.api",
    "Node": "rdmap2p.group.node",
    "Offer": "rdmap2p.group.holding",
    "Pull": "rdmap2p.group.pull",
    "Registration": "rdmap2p.group.reads",
    "RemoteBuffer": "rdmap2p.group.reads",
    "Cluster": "rdmap2p.cluster.api",
    "attach": "rdmap2p.cluster.attach",
    "gate_forward": "rdmap2p.weights.gate",
}

__all__ = [
    "AuthenticationError",
    "Cluster",
    "Error",
    "InputError",
    "JoinError",
    "LeaderLost",
    "LinkReport",
    "MismatchError",
    "Node",
    "NodeReport",
    "Offer",
    "Pull",
    "Registration",
    "RemoteBuffer",
    "Report",
    "Timeout",
    "TransferError",
    "attach",
    "gate_forward",
    "join",
    "lead",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rdmap2p' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
