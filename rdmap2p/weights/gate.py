"""A forward pass that starts while its weights are still arriving."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from rdmap2p._errors import InputError
from rdmap2p.weights import modules


class Arriving(Protocol):
    def wait_for(self, prefix: str, /) -> object: ...


def gate_forward(module: Any, pull: Arriving) -> None:
    """Makes each part of a torch module wait for its weights before it runs.

    `pull` is a fetch into `module`. Each gate removes itself once it has opened, so later passes
    run at full speed. If the pull fails, the forward pass raises its error.
    """
    if not hasattr(module, "register_forward_pre_hook"):
        raise InputError(f"gate_forward needs a torch module, not {type(module).__name__}")
    root = modules.unwrapped(module)
    # Tied parameters go by each of their names, and the source may know only one.
    names: dict[int, list[str]] = {}
    for name, tensor in modules.state_of(root, destination=False).items():
        names.setdefault(id(tensor), []).append(name)

    def wait_for(tensors: list[Any]) -> None:
        for tensor in tensors:
            _wait_for_any(pull, names[id(tensor)])

    for part in root.modules():
        needed = [tensor for tensor in _used_by(part) if id(tensor) in names]
        if needed:
            _gate(part, lambda needed=needed: wait_for(needed))  # type: ignore[misc]


def _used_by(part: Any) -> list[Any]:
    """The tensors that `part`'s own forward may touch.

    Many modules read a child's weights without calling it, as MultiheadAttention does, so a module
    answers for all under it, down to the next stack of layers, whose layers answer for themselves.
    """
    import torch

    tensors = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
    if not _has_stack(part):
        return [*part.parameters(), *part.buffers()]
    for child in part.children():
        if type(child).forward is torch.nn.Module.forward and not _has_stack(child):
            tensors += [*child.parameters(), *child.buffers()]  # It cannot be called.
    return tensors


def _has_stack(part: Any) -> bool:
    import torch

    return any(
        isinstance(inner, torch.nn.ModuleList | torch.nn.Sequential) for inner in part.modules()
    )


def _wait_for_any(pull: Arriving, names: list[str]) -> None:
    for name in names:
        try:
            pull.wait_for(name)
            return
        except InputError:
            continue
    pull.wait_for("")  # A view into another tensor, under a name that the source lacks.


def _gate(part: Any, wait: Callable[[], None]) -> None:
    lock = threading.Lock()

    def hook(*_: object) -> None:
        with lock:
            wait()
            handle.remove()

    handle = part.register_forward_pre_hook(hook, prepend=True)
