#!/usr/bin/env python3
"""Measure a broadcast between two nodes on Soft-RoCE, beside ib_write_bw in the same guest.

Exit status: 0 the target is met; 1 it is missed or a run failed; 2 bad usage.
"""

from __future__ import annotations

import argparse
import compileall
import multiprocessing
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

# Last on the path, so that an installed rdmap2p wins over the source, which has no compiled core.
sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
from harness.results import Row, figure, print_row

import rdmap2p
from tests.lab import rxe

MIB = 1 << 20
TARGET = 0.8
OPTIONS = {
    "address": "127.0.0.1",
    "token": "benchmark",
    "transport": "verbs",
    "verify": False,
    "failure_timeout": 60,
}


def ib_write_bw(mebibytes: int) -> float:
    """In MB/s, for messages of 1 MiB."""
    command = ["ib_write_bw", "-d", "rxe0", "-x", "1", "-F", "--report_gbits"]
    command += ["-s", str(MIB), "-n", str(mebibytes)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):  # Until the server listens.
                time.sleep(0.2)
                client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True)
                if client.returncode == 0:
                    rows = map(str.split, client.stdout.splitlines())
                    return next(float(row[3]) for row in rows if row[:1] == [str(MIB)]) * 125
        finally:
            server.kill()
    raise RuntimeError(f"ib_write_bw failed: {client.stderr}")


def pattern(mebibytes: int, seed: int) -> np.ndarray:
    return np.arange(seed, seed + mebibytes * MIB // 8, dtype=np.uint64)


def receive(pipe: Connection, mebibytes: int) -> None:
    weights = {"w": pattern(mebibytes, 0)}
    with rdmap2p.join(leader=pipe.recv(), **OPTIONS) as node:
        while seed := pipe.recv():
            pipe.send("ready")
            node.broadcast(weights)
            returned = time.monotonic()
            pipe.recv()  # Comparing would take a core from a source that is still in its call.
            pipe.send((returned, np.array_equal(weights["w"], pattern(mebibytes, seed))))


def measure(mebibytes: int, repeats: int) -> Row:
    began = time.monotonic()
    pipe, far = multiprocessing.Pipe()
    receiver = multiprocessing.get_context("fork").Process(target=receive, args=(far, mebibytes))
    receiver.start()
    far.close()
    weights = {"w": pattern(mebibytes, 0)}

    def broadcast(node: rdmap2p.Node, seed: int) -> float:
        weights["w"][:] = pattern(mebibytes, seed)
        pipe.send(seed)
        pipe.recv()
        start = time.monotonic()
        node.broadcast(weights)
        ended = time.monotonic()
        pipe.send("compare")
        returned, right = pipe.recv()
        if not right:
            raise RuntimeError("the receiver has wrong bytes")
        return mebibytes * MIB / (max(ended, returned) - start) / 1e6

    with rdmap2p.lead(port=0, **OPTIONS) as node:
        pipe.send(node.address)
        node.wait_for_members(2)
        first = broadcast(node, 1)
        pairs = [(broadcast(node, 2 + n), ib_write_bw(mebibytes)) for n in range(repeats)]
        pipe.send(0)
    receiver.join()
    figures = [
        figure("rdmap2p, first call (links and registration)", "MB/s", [first]),
        figure("rdmap2p", "MB/s", [ours for ours, _ in pairs]),
        figure("ib_write_bw", "MB/s", [theirs for _, theirs in pairs]),
        figure("rdmap2p / ib_write_bw", "times", [a / b for a, b in pairs], at_least=TARGET),
    ]
    work = f"{mebibytes} MiB between 2 nodes on Soft-RoCE, verify=False"
    return Row(name="verbs", work=work, figures=figures, seconds=time.monotonic() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256, choices=range(8, 513), metavar="N")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 101), metavar="N")
    arguments = parser.parse_args()
    if rxe.in_guest():
        row = measure(arguments.mebibytes, arguments.repeats)
        print_row(row)
        return 0 if row.figures[-1].met else 1
    if problem := rxe.unavailable():
        parser.error(problem)
    compileall.compile_dir(Path(rdmap2p.__file__).parent, quiet=1)  # The guest cannot.
    with tempfile.TemporaryDirectory() as job:
        outcome = rxe.run([sys.executable, Path(__file__).resolve(), *sys.argv[1:]], Path(job))
    print(outcome.output, end="")
    return min(outcome.status, 1)


if __name__ == "__main__":
    sys.exit(main())
