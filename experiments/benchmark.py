#!/usr/bin/env python3
"""Measure rdmap2p beside one copy (iperf3), gloo and Open MPI, on shaped hosts. Needs root.

Exit status: 0 every target is met; 1 one is missed or a row failed; 2 bad usage.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import sys
import time
from pathlib import Path

# Last on the path, so that an installed rdmap2p wins over the source, which has no compiled core.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness.bench import PEERS, Bench
from harness.results import Results, Row, describe_machine, print_row
from harness.rows import ROWS

from tests.lab import hosts


def option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value.lower())
    except ValueError:
        return name, value


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names or patterns such as 'hosts-*' (default: all)")
    add("--list", action="store_true", help="list the rows and stop")
    add("--repeats", type=int, help="runs behind each median (default: 3 shaped, 5 unshaped)")
    add(
        "--set",
        type=option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword of rdmap2p.join, such as block_size=262144",
    )
    add("--skip", action="append", default=[], choices=[*PEERS, "peers"], help="leave a peer out")
    add("--shrink", type=int, default=1, metavar="N", help="1/N of the bytes, to try the harness")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each row")
    args = parser.parse_args()
    if min(args.shrink, 1 if args.repeats is None else args.repeats) < 1:
        parser.error("--repeats and --shrink must be at least 1")
    for pattern in args.rows:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}: see --list")
    patterns = args.rows or ["*"]
    args.rows = [name for name in ROWS if any(fnmatch.fnmatch(name, p) for p in patterns)]
    if not args.list and (reason := hosts.unavailable()):
        parser.error(reason)
    return args


def main() -> int:
    args = arguments()
    if args.list:
        for name in args.rows:
            print(f"{name:16} {ROWS[name].work}")
        return 0
    # An installed package has its bytecode, so compiling is no part of a command's time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peers = [] if "peers" in args.skip else [peer for peer in PEERS if peer not in args.skip]
    results = Results(
        arguments=sys.argv[1:],
        options=dict(args.set),
        shrink=args.shrink,
        machine=describe_machine(),
    )
    with Bench(args.repeats, results.options, peers, args.shrink) as bench:
        for name in args.rows:
            row = Row(name=name, work=ROWS[name].work)
            started = time.monotonic()
            try:
                for figure in ROWS[name].measure(bench):
                    row.figures.append(figure)
            except Exception as error:  # the other rows are still worth having
                row.error = f"{type(error).__name__}: {error}"
            row.seconds = time.monotonic() - started
            results.rows.append(row)
            results.link_rates = bench.link_rates
            print_row(row)
            if args.json:
                results.write(args.json)
    bad = [row.name for row in results.rows if not row.ok]
    print(f"Missed or failed: {' '.join(bad)}" if bad else "Every target that was judged is met.")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
