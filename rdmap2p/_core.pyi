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

from collections.abc import Mapping, Sequence

from typing_extensions import Buffer

from rdmap2p._errors import Error

# Memory

HOST: int
CUDA: int
FILE: int

class StorageError(Error): ...

class Region:
    def __init__(
        self,
        segments: Sequence[tuple[int, int, int, int]],
        writable: bool,
        names: Mapping[int, str] = ...,
    ) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    def read(self, offset: int, length: int) -> bytes: ...
    def read_into(self, offset: int, buffer: Buffer) -> None: ...
    def write(self, offset: int, data: Buffer) -> None: ...
    def checksum(self, offset: int, length: int) -> int: ...

def crc32c_by_kernel(data: Buffer, earlier: int = 0) -> dict[str, int]: ...
def crc32c_combine(first: int, second: int, second_length: int) -> int: ...

# Engine

# Verbs
