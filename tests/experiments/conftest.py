import json

import pytest

from rdmap2p.cli import main
from tests.support.commands import workspace  # noqa: F401


@pytest.fixture
def run(capsys):
    """Runs `rdmap2p ARGS` in this process: its status, stdout (parsed if JSON) and stderr."""

    def run(*args):
        status = main([str(arg) for arg in args])
        output, errors = capsys.readouterr()
        return status, json.loads(output) if "--json" in args else output, errors

    return run
