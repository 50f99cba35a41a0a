"""What all subcommands share: exit statuses, and which stream gets what."""

from __future__ import annotations

import json
import sys

SUCCESS = 0
FAILURE = 1
BAD_INPUT = 2
PARTIAL = 3  # some receivers have the model
INTERRUPTED = 130

printed_json = False  # so that a later error does not add a second document


def print_json(document: object) -> None:
    """Print the one document that `--json` allows on stdout."""
    global printed_json
    printed_json = True
    print(json.dumps(document, indent=2), flush=True)


def print_error(message: str) -> None:
    print(f"rdmap2p: error: {message}", file=sys.stderr, flush=True)


def print_warning(message: str) -> None:
    print(f"rdmap2p: warning: {message}", file=sys.stderr, flush=True)
