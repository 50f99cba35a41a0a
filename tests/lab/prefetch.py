"""Fills the caches that the lab's tests would otherwise fill on first use.

It needs only the standard library, so CI runs it while pip is still installing.
"""

from tests.lab import containers, rxe

if __name__ == "__main__":
    print(containers.base_archive())
    print(rxe.cached_kernel())
