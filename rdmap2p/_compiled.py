"""Imported first. Python started in a checkout finds the source there, which has no core."""

import importlib.util
import os

if importlib.util.find_spec("rdmap2p._core") is None:
    raise ImportError(
        f"rdmap2p was imported from {os.path.dirname(__file__)}, which has no compiled core for "
        "this Python. In a checkout, run `make build` and use .venv/bin/python; after "
        "`pip install .`, start Python in another folder."
    )
