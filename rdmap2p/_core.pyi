"""Types of the compiled core. The headers under csrc/ hold the contracts."""

from enum import Enum

# Schedules

class Algorithm(Enum):
    AUTO = 0
    BINOMIAL = 1
    CHAIN = 2
    TREE = 3
    SEQUENTIAL = 4

class Receipt:
    @property
    def step(self) -> int: ...
    @property
    def sender(self) -> int: ...
    @property
    def block(self) -> int: ...

class Schedule:
    def __init__(self, algorithm: Algorithm, size: int, blocks: int) -> None: ...
    def steps(self) -> int: ...
    def senders(self, rank: int) -> list[int]: ...
    def next(self, rank: int, sender: int, step: int) -> Receipt | None: ...

# Memory

# Engine

# Verbs
