import os
import tempfile
from pathlib import Path

import pytest

from tests.lab import slurm
from tests.launchers.checks import AWKWARD
from tests.support.clone import copy_clone


@pytest.fixture(scope="module")
def lab():
    if reason := slurm.unavailable():
        pytest.skip(reason)
    with slurm.SlurmLab(4) as lab:
        yield lab


@pytest.fixture
def workspace(lab):
    """A fresh clone that the lab's user owns, under a name that a shell would mangle."""
    parent = Path(tempfile.mkdtemp(dir=lab.home(slurm.USER)))
    clone = copy_clone(parent / AWKWARD)
    for path in (parent, *parent.rglob("*")):
        os.chown(path, slurm.USER_ID, slurm.USER_ID, follow_symlinks=False)
    return clone
