"""Every error that rdmap2p raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmap2p._report import Report


class Error(Exception):
    """The base of all errors."""


class InputError(Error, ValueError):
    """An argument, setting or file is wrong. Nothing was sent or changed."""


class JoinError(Error):
    """This process could not become a node of the group."""


class AuthenticationError(JoinError):
    """The other end does not have the same secret."""


class TransferError(Error):
    """This node's copy is incomplete.

    `modified` tells whether its weights were partly overwritten.
    """

    def __init__(self, message: str, *, report: Report | None = None, modified: bool = False):
        super().__init__(message)
        self.report = report
        self.modified = modified


class MismatchError(TransferError, ValueError):
    """This node's weights differ from the source's in names, shapes, dtypes or ties."""


class LeaderLost(TransferError):
    """The leader is gone, or has dropped this node."""


class Timeout(TransferError, TimeoutError):
    """A wait ran out."""
