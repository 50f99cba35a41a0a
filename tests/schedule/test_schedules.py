"""Properties that every schedule has, checked by playing it step by step."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmap2p._core import Algorithm, Schedule

STEPS = {
    Algorithm.BINOMIAL: lambda size, blocks: blocks - 1 + ceil_log2(size),
    Algorithm.CHAIN: lambda size, blocks: blocks + size - 2,
    Algorithm.TREE: lambda size, blocks: blocks * ceil_log2(size),
    Algorithm.SEQUENTIAL: lambda size, blocks: blocks * (size - 1),
}
every_algorithm = pytest.mark.parametrize("algorithm", STEPS, ids=lambda each: each.name.lower())


def ceil_log2(size):
    return (size - 1).bit_length()


def receipts(schedule, rank, sender):
    step = 0
    while receipt := schedule.next(rank, sender, step):
        assert receipt.step >= step and receipt.sender == sender
        yield receipt.step, receipt.block
        step = receipt.step + 1


def play(algorithm, size, blocks):
    """Checks the whole multicast and returns its sends as (step, sender, receiver, block)."""
    case = f"{algorithm}, {size} nodes, {blocks} blocks"
    schedule = Schedule(algorithm, size, blocks)
    sends = [
        (step, sender, rank, block)
        for rank in range(size)
        for sender in schedule.senders(rank)
        for step, block in receipts(schedule, rank, sender)
    ]
    arrivals = sorted((rank, block) for _, _, rank, block in sends)
    assert arrivals == [(rank, block) for rank in range(1, size) for block in range(blocks)], case

    arrived = {(rank, block): step for step, _, rank, block in sends}
    assert all(sender == 0 or arrived[sender, block] < step for step, sender, _, block in sends), (
        f"a node sends what it lacks: {case}"
    )
    assert len({(step, sender) for step, sender, _, _ in sends}) == len(sends), case
    assert len({(step, rank) for step, _, rank, _ in sends}) == len(sends), case

    steps = STEPS[algorithm](size, blocks) if size > 1 and blocks else 0
    assert max(arrived.values(), default=-1) + 1 == schedule.steps() == steps, case
    return sends


@every_algorithm
def test_every_group_size(algorithm):
    for size in range(1, 131):
        for blocks in (0, 1, 2, 7):
            play(algorithm, size, blocks)


def test_binomial_pipeline_wherever_the_last_block_falls_in_a_phase():
    for size in range(2, 131):
        phase = ceil_log2(size)
        for blocks in range(phase + 1, 2 * phase + 1):
            sends = play(Algorithm.BINOMIAL, size, blocks)
            from_source = sorted(block for _, sender, _, block in sends if sender == 0)
            assert from_source == [*range(blocks - 1), *[blocks - 1] * phase]


@every_algorithm
@settings(max_examples=15)
@given(size=st.integers(1, 1100), blocks=st.integers(0, 30))
def test_larger_groups(algorithm, size, blocks):
    play(algorithm, size, blocks)


@every_algorithm
def test_senders_are_exactly_the_ranks_that_send(algorithm):
    for size, blocks in [(1, 3), (2, 1), (11, 1), (11, 2), (33, 9)]:
        schedule = Schedule(algorithm, size, blocks)
        for rank in range(size + 1):
            sending = [sender for sender in range(size + 1) if schedule.next(rank, sender, 0)]
            assert sorted(schedule.senders(rank)) == sending
            assert len(sending) <= ceil_log2(size)


@every_algorithm
def test_a_walk_can_start_at_any_step(algorithm):
    schedule = Schedule(algorithm, 13, 10)
    for rank in range(13):
        for sender in schedule.senders(rank):
            walk = list(receipts(schedule, rank, sender))
            for step in [*range(schedule.steps() + 2), 2**64 - 1]:
                found = schedule.next(rank, sender, step)
                expected = next((each for each in walk if each[0] >= step), None)
                assert (found and (found.step, found.block)) == expected


@pytest.mark.parametrize(("size", "blocks"), [(1024, 10**6), (1000, 2**40), (2**32 - 1, 2**29)])
def test_a_pipeline_too_large_for_a_table(size, blocks):
    schedule = Schedule(Algorithm.BINOMIAL, size, blocks)
    assert schedule.steps() == blocks - 1 + ceil_log2(size)

    def arrivals(rank, first, last):
        for sender in schedule.senders(rank):
            step = first
            while (receipt := schedule.next(rank, sender, step)) and receipt.step <= last:
                yield receipt
                step = receipt.step + 1

    # The sends that bring the last block to the last rank, followed back to the source.
    rank, before = size - 1, schedule.steps()
    while rank != 0:
        recent = arrivals(rank, blocks - 1, before - 1)
        (receipt,) = [each for each in recent if each.block == blocks - 1]
        rank, before = receipt.sender, receipt.step


@pytest.mark.parametrize(
    "arguments", [(Algorithm.AUTO, 4, 4), (Algorithm.CHAIN, 0, 4), (Algorithm.TREE, 4, 2**63)]
)
def test_impossible_schedules_are_refused(arguments):
    with pytest.raises(ValueError, match="a schedule"):
        Schedule(*arguments)
