"""Publishing and fetching: late joiners, early layers, several sources and new versions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness.agent import LAYERS
from harness.bench import Bench, Recipe, Work
from harness.results import Figure, figure
from harness.team import call_all, elapsed

WORK = Work()


@dataclasses.dataclass(frozen=True)
class Round:
    answers: list[dict[str, Any]]  # the receivers', in the order in which they started
    publisher_sent: int


def fetch_rounds(bench: Bench, sources: int = 1, gap: float = 0, layers: int = 0) -> list[Round]:
    """Each round has a new group, so its receivers have neither old bytes nor connections."""
    rounds = []
    for _ in range(bench.repeats(WORK)):
        with bench.group(WORK) as agents:
            agents.new_bytes(sources)
            for source in agents.all[:sources]:
                source.call("publish", version=1)
            receivers = agents.all[sources:]
            before = agents.source.host.traffic()[1]
            at = agents.soon()
            for place, remote in enumerate(receivers):
                remote.ask("fetch", version=1, at=at + place * gap, layers=layers)
            answers = [remote.answer() for remote in receivers]
            rounds.append(Round(answers, agents.source.host.traffic()[1] - before))
            agents.check()
    return rounds


def together(bench: Bench) -> Iterator[Figure]:
    rounds = [each.answers for each in fetch_rounds(bench, layers=1)]
    yield bench.copies("all have the model", WORK, [elapsed(r) for r in rounds], at_most=1.10)
    first = [max(answer["layers"][0] for answer in r) - r[0]["start"] for r in rounds]
    yield bench.copies(f"all can use the first of {LAYERS} layers", WORK, first, at_most=0.10)


def staggered(bench: Bench) -> Iterator[Figure]:
    rounds = fetch_rounds(bench, gap=0.3)
    slowest = [max(a["end"] - a["start"] for a in each.answers) for each in rounds]
    yield bench.copies("the slowest, from its own start", WORK, slowest, at_most=1.25)
    sent = [each.publisher_sent / bench.size(WORK) for each in rounds]
    yield figure("the publisher sends", "payloads", sent, at_most=2)


def two_sources(bench: Bench) -> Iterator[Figure]:
    rounds = [each.answers for each in fetch_rounds(bench, sources=2, layers=LAYERS)]
    covered = [
        max(min(answer["layers"][layer] for answer in r) for layer in range(LAYERS)) - r[0]["start"]
        for r in rounds
    ]
    yield bench.copies("they hold one copy between them", WORK, covered, at_most=0.6)
    yield bench.copies("all have the model", WORK, [elapsed(r) for r in rounds])


def new_version(changed: int, copies: float, wire: float | None, bench: Bench) -> Iterator[Figure]:
    """Time runs from the call of `publish`, so the hashing on both sides counts."""
    seconds, shares = [], []
    with bench.group(WORK) as agents:
        agents.new_bytes()
        agents.source.call("publish", version=1)
        call_all(agents.receivers, "fetch", version=1, at=0)
        for version in range(2, 2 + bench.repeats(WORK)):
            agents.source.call("unpublish")
            agents.new_bytes(tensors=changed)
            before = sum(remote.host.traffic()[0] for remote in agents.receivers)
            at = agents.soon()
            agents.source.ask("publish", version=version, at=at)
            answers = call_all(agents.receivers, "fetch", version=version, at=at)
            seconds.append(elapsed([agents.source.answer(), *answers]))
            received = sum(remote.host.traffic()[0] for remote in agents.receivers) - before
            shares.append(100 * received / (bench.size(WORK) * len(agents.receivers)))
            agents.check()
    yield bench.copies("all have the version", WORK, seconds, at_most=copies)
    yield figure("on the wire, of a full update", "%", shares, at_most=wire)


_FEW = math.ceil(0.05 * WORK.tensors)

ROWS = {
    "fetch-together": Recipe("7 fetches that start together", together),
    "fetch-staggered": Recipe("7 fetches that start 0.3 s apart", staggered),
    "fetch-2-sources": Recipe("2 sources, 6 receivers", two_sources),
    "version-5": Recipe(
        f"a new version in which {_FEW} of {WORK.tensors} tensors of 1 MiB changed",
        partial(new_version, _FEW, 0.2, 8),
    ),
    "version-all": Recipe(
        "a new version in which everything changed", partial(new_version, WORK.tensors, 1.10, None)
    ),
}
