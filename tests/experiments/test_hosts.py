"""The shaped hosts that the benchmark and the fault tests stand on."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.lab import hosts as lab

pytestmark = pytest.mark.lab

SINK = """
import socket
server = socket.create_server(("", 7000))
print(flush=True)
while True:
    with server.accept()[0] as peer:
        while peer.recv(1 << 20):
            pass
"""
SEND = """
import socket, sys
peer = socket.create_connection((sys.argv[1], 7000), timeout=float(sys.argv[3]))
peer.sendall(bytes(int(sys.argv[2])))
peer.shutdown(socket.SHUT_WR)
peer.recv(1)
"""
OWNER = """
import sys
from tests.lab.hosts import Lab
with Lab(2) as hosts:
    shell = hosts[1].popen(["sh", "-c", "sleep 600 & echo started; wait"])
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _needs_namespaces():
    if reason := lab.unavailable():
        pytest.skip(reason)


def start_sink(host):
    with host.popen([sys.executable, "-c", SINK], stdout=subprocess.PIPE).stdout as output:
        output.readline()


def send(host, to, size, timeout=60):
    host.run([sys.executable, "-c", SEND, to.address, size, timeout])


def test_a_link_is_limited_counted_and_private_to_its_lab():
    size = 1 << 20
    with lab.Lab(2, mbit=16) as hosts, lab.Lab(2) as others:
        start_sink(hosts[0])
        start = time.monotonic()
        send(hosts[1], hosts[0], size)
        # Load can only lengthen this. The first 256 KiB pass as a burst.
        assert time.monotonic() - start > 0.75 * size * 8 / 16e6
        assert size < hosts[0].traffic()[0] < 2 * size
        assert size < hosts[1].traffic()[1] < 2 * size
        with pytest.raises(RuntimeError, match="refused"):
            send(others[1], others[0], 1)


def test_a_host_can_be_cut_off_and_reconnected():
    with lab.Lab(2) as hosts:
        start_sink(hosts[0])
        send(hosts[1], hosts[0], 1)
        hosts[0].cut()
        with pytest.raises(RuntimeError, match="timed out"):
            send(hosts[1], hosts[0], 1, timeout=0.2)
        hosts[0].reconnect()
        send(hosts[1], hosts[0], 1)


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_outlives_the_owner(killed):
    pipe = subprocess.PIPE
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdin=pipe, stdout=pipe, cwd=root
    ) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        assert len(family) == 5
        if killed:
            owner.kill()

    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
