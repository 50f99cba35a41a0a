"""What rdmap2p is compared with: one copy by iperf3, gloo, and Open MPI."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.team import Team, call_all, elapsed
from tests.lab.hosts import INTERFACE, Host, Lab

# A peer that needs this many seconds for one broadcast is timed once.
PATIENCE = 8.0

# A pipeline of 64 KiB segments.
_TUNED = {
    "coll_tuned_use_dynamic_rules": 1,
    "coll_tuned_bcast_algorithm": 3,
    "coll_tuned_bcast_algorithm_segmentsize": 65536,
}


def link_rate(mbit: int, size: int) -> float:
    """Bytes a second that iperf3 receives between two hosts, over about `size` bytes."""
    seconds = max(1, round(size * 8 / (mbit * 1e6)))
    with Lab(2, mbit) as (server, client):
        listening = server.popen(["iperf3", "-s", "-1", "--forceflush"], stdout=subprocess.PIPE)
        assert listening.stdout is not None
        if not listening.stdout.readline():
            raise RuntimeError("iperf3 did not start: install it")
        result = client.run(["iperf3", "--client", server.address, "--time", seconds, "--json"])
    return float(json.loads(result)["end"]["sum_received"]["bits_per_second"]) / 8


def gloo(hosts: Sequence[Host], size: int, repeats: int) -> list[float]:
    team = Team(hosts, size, tensors=1)
    samples: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        for rank, remote in enumerate(team.all):
            remote.ask("join_gloo", store=store, rank=rank, size=len(hosts), interface=INTERFACE)
        for remote in team.all:
            remote.answer()
        while len(samples) < repeats and max(samples, default=0) < PATIENCE:
            team.new_bytes()
            samples.append(elapsed(call_all(team.all, "broadcast_gloo", at=team.soon())))
            team.check()
    return samples


def open_mpi(
    hosts: Sequence[Host], size: int, repeats: int, *, tuned: bool, scratch: Path
) -> list[list[float]]:
    """For each repeat, the seconds until each rank returned."""
    program = scratch / "bcast"
    if not program.exists():
        source = Path(__file__).with_name("bcast.c")
        subprocess.run(["mpicc", "-O2", "-o", program, source], check=True)
    # mpirun starts its daemons with `AGENT ADDRESS COMMAND...`, as it would with ssh.
    agent = scratch / "enter"
    cases = (f'{host.address}) exec {shlex.join(host.command([]))} sh -c "$*";;' for host in hosts)
    agent.write_text("\n".join(["#!/bin/sh", 'to=$1; shift; case "$to" in', *cases, "esac\n"]))
    agent.chmod(0o755)
    settings = {
        "plm_rsh_agent": agent,
        "plm_rsh_no_tree_spawn": 1,
        "pml": "ob1",
        "btl": "tcp,self",
        "btl_tcp_if_include": INTERFACE,
        "oob_tcp_if_include": INTERFACE,
        "rtc": "^hwloc",
        # Each host believes that it has the cores to itself, and would spin on them.
        "mpi_yield_when_idle": int(len(hosts) > len(os.sched_getaffinity(0))),
        **(_TUNED if tuned else {}),
    }
    command: list[object] = ["env", f"TMPDIR={scratch}", "mpirun", "--allow-run-as-root"]
    command += ["--bind-to", "none", "--host", ",".join(host.address for host in hosts)]
    for name, value in settings.items():
        command += ["--mca", name, value]
    output = hosts[0].run([*command, program, size, repeats, PATIENCE], timeout=300)
    try:
        return [[float(word) for word in line.split()] for line in output.splitlines()]
    except ValueError:
        sys.stderr.write(output)
        raise
