"""A holder whose Python does not run when a peer first calls it."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import rdmap2p
from tests.support.groups import DEFAULTS

FAILURE_TIMEOUT = 1.5

HOLDER = f"""
import ctypes, sys, numpy, rdmap2p
node = rdmap2p.join(leader=sys.argv[1], token="secret", failure_timeout=120)
data = numpy.arange(1000)
node.publish("m", {{"w": data}})
remote = node.register(data).remote
with_the_gil = ctypes.PyDLL(None)
line = b"%d %d %d\\n" % remote
with_the_gil.write(1, line, len(line))
with_the_gil.usleep({int(2.5e6 * FAILURE_TIMEOUT)})
sys.stdin.read()
"""


@pytest.fixture
def scene():
    options = {**DEFAULTS, "failure_timeout": FAILURE_TIMEOUT}
    with rdmap2p.lead(address="127.0.0.1", port=0, **options) as node:
        command = [sys.executable, "-c", HOLDER, node.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            try:
                yield node, holder, tuple(map(int, holder.stdout.readline().split()))
            finally:
                holder.kill()


def test_one_that_holds_the_gil_is_waited_for(scene):
    node, _, remote = scene
    fetched, read = np.zeros(1000, int), np.zeros(1000, int)
    pull = node.fetch("m", into={"w": fetched})
    assert node.read(remote, read).ok and pull.wait().ok
    assert fetched.tolist() == read.tolist() == list(range(1000))


def test_one_that_is_frozen_is_not(scene):
    node, holder, remote = scene
    os.kill(holder.pid, signal.SIGSTOP)
    pull = node.fetch("m")
    for call in (lambda: node.read(remote, np.zeros(1000, int)), pull.wait):
        with pytest.raises(rdmap2p.TransferError, match="silent"):
            call()
