"""Memory, idle cost, start-up, and how time and memory grow with the model."""

from __future__ import annotations

import contextlib
import filecmp
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from harness.bench import GIB, MIB, Bench, Recipe, Work, broadcast
from harness.results import Figure, figure
from harness.team import call_all, team
from tests.lab.hosts import Lab

RDMAP2P = [sys.executable, Path(sys.executable).with_name("rdmap2p")]
IDLE_SECONDS = 5


def in_place(bench: Bench, work: Work, repeats: int) -> tuple[list[float], float, float]:
    """Seconds; the most MiB that any node added; the most MiB of any process less its weights."""
    size = bench.size(work)
    with team(work.hosts, work.mbit, size, work.tensors) as agents:
        # Taken before rdmap2p is imported, so its code and its threads count too.
        before = call_all(agents.all, "reset_peak_memory")
        agents.join(bench.options)
        seconds = [broadcast(agents).seconds for _ in range(repeats)]
        peaks = call_all(agents.all, "peak_memory")
    added = max(peak - base for peak, base in zip(peaks, before, strict=True))
    return seconds, added / MIB, (max(peaks) - size) / MIB


def memory_in_place(bench: Bench) -> Iterator[Figure]:
    _, added, whole = in_place(bench, Work(3, mbit=None, size=2 * GIB), repeats=2)
    yield figure("peak above the weights, by rdmap2p", "MiB", [added], at_most=64)
    yield figure("the same with Python and NumPy", "MiB", [whole])


def tenfold(small: Work, large: Work, bench: Bench) -> Iterator[Figure]:
    few, few_memory, _ = in_place(bench, small, bench.repeats(small))
    many, many_memory, _ = in_place(bench, large, bench.repeats(large))
    yield figure("the smaller model", "s", few)
    yield figure("the larger model", "s", many)
    yield figure("time grows", "times", [s / statistics.median(few) for s in many], at_most=11)
    yield figure("peak above the smaller model's weights", "MiB", [few_memory])
    if more := large.tensors - small.tensors:
        yield figure("peak above the larger model's weights", "MiB", [many_memory])
        each = (many_memory - few_memory) * MIB / more
        yield figure("memory for each further tensor", "bytes", [each])
    else:
        yield figure("peak above the larger model's weights", "MiB", [many_memory], at_most=64)


def scale_out(*args: object, watch: bool = False) -> tuple[float, int]:
    """Run the whole command on one host: its seconds, and the most that one worker allocated."""
    peak = 0
    with Lab(1) as (host,):
        start = time.monotonic()
        pipe = subprocess.PIPE
        command = host.popen([*RDMAP2P, "scale-out", *args, "--json"], stdout=pipe, stderr=pipe)
        while watch and command.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(command.pid).children(recursive=True):
                    memory = worker.memory_info()
                    peak = max(peak, memory.rss - memory.shared)  # `shared` is the files' pages
            time.sleep(0.01)
        output, errors = command.communicate(timeout=600)
        seconds = time.monotonic() - start
    if command.returncode or not json.loads(output)["ok"]:
        raise RuntimeError(f"scale-out failed: {errors.decode()[-500:]}")
    return seconds, peak


def memory_with_dest(bench: Bench) -> Iterator[Figure]:
    folder = bench.scratch / "dest"
    for size in 256 * MIB, 2 * GIB:
        model = folder / "model"
        model.mkdir(parents=True)
        with (model / "weights.bin").open("wb") as file:
            bits = np.random.SFC64(size)
            for _ in range(bench.size(Work(size=size)) // MIB):
                file.write(bits.random_raw(MIB // 8).tobytes())
        try:
            _, peak = scale_out(model, "--workers", 3, "--dest", folder / "{id}", watch=True)
            for id in "12":
                if not filecmp.cmp(model / "weights.bin", folder / id / "weights.bin", False):
                    raise RuntimeError(f"node {id} has wrong bytes")
        finally:
            shutil.rmtree(folder)
        yield figure(f"a worker, model of {size // MIB} MiB", "MiB", [peak / MIB], at_most=256)


def idle(bench: Bench) -> Iterator[Figure]:
    with bench.group(Work(size=8 * MIB)) as agents:
        broadcast(agents)
        before = call_all(agents.all, "cpu_seconds")
        time.sleep(IDLE_SECONDS)
        after = call_all(agents.all, "cpu_seconds")
    busiest = max(late - early for late, early in zip(after, before, strict=True))
    yield figure("the busiest node", "% of a core", [100 * busiest / IDLE_SECONDS], at_most=1)


def start_up(bench: Bench) -> Iterator[Figure]:
    repeats = range(bench.repeats(Work(mbit=None)))
    seconds = [scale_out("synthetic:1MiB", "--workers", 4)[0] for _ in repeats]
    yield figure("the whole command", "s", seconds, at_most=1.5)


ROWS = {
    "memory": Recipe("an in-place broadcast of 2 GiB to 3 hosts", memory_in_place),
    "memory-dest": Recipe("scale-out --dest to 3 workers, less the files' pages", memory_with_dest),
    "idle": Recipe("a group of 8 nodes after a broadcast", idle),
    "start-up": Recipe("scale-out synthetic:1MiB --workers 4", start_up),
    "tenfold-bytes": Recipe(
        "512 MiB, then 5 GiB, to 2 hosts, no shaping",
        partial(tenfold, Work(2, None, 512 * MIB), Work(2, None, 5 * GIB)),
    ),
    "tenfold-tensors": Recipe(
        "10,000, then 100,000 tensors of 4 KiB to 2 hosts, no shaping",
        partial(
            tenfold, Work(2, None, 4096 * 10_000, 10_000), Work(2, None, 4096 * 100_000, 100_000)
        ),
    ),
}
