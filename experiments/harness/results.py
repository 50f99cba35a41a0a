"""What the benchmark measured, as it is stored and printed."""

from __future__ import annotations

import datetime
import importlib.metadata
import os
import platform
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec


class Figure(msgspec.Struct, kw_only=True):
    """A median, and the target that it is held to, if any."""

    name: str
    unit: str
    value: float
    samples: list[float]
    at_most: float | None = None
    at_least: float | None = None
    met: bool | None = None

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:.3g}"
        return "" if self.at_least is None else f"at least {self.at_least:.3g}"

    @property
    def spread(self) -> str:
        if len(self.samples) < 2:
            return ""
        return f"{digits(min(self.samples))} to {digits(max(self.samples))}"

    @property
    def verdict(self) -> str:
        return {True: "met", False: "missed", None: ""}[self.met]


def digits(value: float) -> str:
    return f"{value:.{3 if abs(value) < 10 else 1}f}"


def figure(
    name: str,
    unit: str,
    samples: Sequence[float],
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> Figure:
    value = statistics.median(samples)
    met = None
    if at_most is not None:
        met = value <= at_most
    elif at_least is not None:
        met = value >= at_least
    return Figure(
        name=name,
        unit=unit,
        value=value,
        samples=list(samples),
        at_most=at_most,
        at_least=at_least,
        met=met,
    )


class Row(msgspec.Struct, kw_only=True):
    name: str
    work: str
    figures: list[Figure] = []
    error: str | None = None
    seconds: float = 0.0  # spent on the row, set-up included

    @property
    def ok(self) -> bool:
        return self.error is None and all(figure.met is not False for figure in self.figures)


class Machine(msgspec.Struct, kw_only=True):
    date: str
    cpu: str
    cores: int
    memory: int
    kernel: str
    load: float  # the one-minute load average before the run
    versions: dict[str, str]


class Results(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    arguments: list[str]
    options: dict[str, Any]
    shrink: int
    machine: Machine
    link_rates: dict[int, float] = {}  # Mbit/s of shaping: bytes a second that iperf3 reached
    rows: list[Row] = []

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @staticmethod
    def read(path: Path) -> Results:
        return msgspec.json.decode(path.read_bytes(), type=Results)


def describe_machine() -> Machine:
    versions = {"python": platform.python_version()}
    installed = {entry.name: entry.version for entry in importlib.metadata.distributions()}
    versions |= {name: installed[name] for name in ("rdmap2p", "torch") if name in installed}
    for name, program, word in ("Open MPI", "mpirun", 3), ("iperf3", "iperf3", 1):
        if shutil.which(program):
            banner = subprocess.run([program, "--version"], capture_output=True, text=True)
            versions[name] = banner.stdout.split()[word]
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Machine(
        date=datetime.date.today().isoformat(),
        cpu=next(models, platform.machine()),
        cores=len(os.sched_getaffinity(0)),
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        kernel=".".join(platform.release().split(".")[:2]),
        load=round(os.getloadavg()[0], 2),
        versions=versions,
    )


def print_row(row: Row) -> None:
    print(f"{row.name}: {row.work} [{row.seconds:.0f} s]")
    for each in row.figures:
        value = f"{digits(each.value):>8} {each.unit}"
        line = f"  {each.name:42}{value:19}{each.spread:18}{each.target:15}{each.verdict}"
        print(line.rstrip())
    if row.error:
        print(f"  failed: {row.error}")
    print(end="", flush=True)
