"""Every row of the benchmark, by name, in the order in which they run."""

from harness.rows import faults, fetches, multicast, resources

ROWS = multicast.ROWS | faults.ROWS | fetches.ROWS | resources.ROWS
