"""`rdmap2p predict`. Its accuracy and its speed are rows of the benchmark."""

from pathlib import Path

import pytest

from rdmap2p.experiments.predict import Costs, parse_rate, predict

MIB = 1 << 20


@pytest.mark.parametrize(
    ("algorithm", "nodes", "sources", "steps"),
    [
        ("binomial", 12, 1, 100 - 1 + 4),
        ("chain", 12, 1, 100 + 12 - 2),
        ("tree", 12, 1, 100 * 4),
        ("sequential", 12, 1, 100 * 11),
        ("sequential", 12, 3, 100 * 3),
    ],
)
def test_time_follows_the_schedule(algorithm, nodes, sources, steps):
    def at(cost):
        costs = Costs(block=cost, setup=0.5)
        options = {"algorithm": algorithm, "block_size": MIB, "sources": sources}
        prediction = predict(100 * MIB, nodes, MIB, costs, **options)
        return prediction.predicted_seconds, prediction.limited_by

    assert at(0.1) == (0.5 + steps, "link")
    assert at(2) == (0.5 + 2 * steps, "block cost")


@pytest.mark.parametrize(
    "text", ["8Gbit", "8 Gbit/s", "8gbps", "8G", "8GbE", "8000Mb/s", "1GB/s", "1 gbyte/s"]
)
def test_spellings_of_a_rate(text):
    assert parse_rate(text) == 8e9


def test_a_prediction_measures_its_costs_and_says_what_it_is(run):
    args = ("predict", "--size", "1TB", "--nodes", "2,1024", "--rate", "1Gbit")
    _, document, _ = run(*args, "--json")
    assert document["predicted"] and document["costs"]["measured"]
    assert document["costs"]["setup"] > 0
    few, many = document["predictions"]
    assert (few["nodes"], many["nodes"], many["algorithm"]) == (2, 1024, "binomial")
    assert many["predicted_seconds"] > many["one_copy_seconds"] > 8000

    status, output, _ = run(*args, "--block-cost", "0.001ms", "--plot", "p.png")
    assert status == 0 and output.startswith("Predicted, not measured")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--rate", "400"),
        ("--rate", "0Gbit"),
        ("--size", "0"),
        ("--size", "9PB"),
        ("--nodes", "1"),
        ("--sources", "4"),
        ("--block-size", "8GiB"),
        ("--transport", "udp"),
    ],
)
def test_bad_usage_is_refused(run, flag, value):
    given = {"--size": "1GB", "--nodes": "4", "--rate": "1Gbit", flag: value}
    status, _, errors = run("predict", *(word for pair in given.items() for word in pair))
    assert status == 2 and flag.strip("-") in errors
