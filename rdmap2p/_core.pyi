"""Types of the compiled core. The headers under csrc/ hold the contracts."""

from collections.abc import Mapping, Sequence
from enum import Enum

from typing_extensions import Buffer

from rdmap2p._errors import Error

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

def buffer_address(data: Buffer) -> int: ...
def crc32c_by_kernel(data: Buffer, earlier: int = 0) -> dict[str, int]: ...
def crc32c_combine(first: int, second: int, second_length: int) -> int: ...

# CUDA

def cuda_unavailable() -> str | None: ...
def cuda_device_count() -> int: ...
def cuda_free_memory(gpu: int, /) -> int: ...
def cuda_device_of(address: int, /) -> int | None: ...
def cuda_buffer_id(gpu: int, address: int, /) -> int: ...
def cuda_checksum_fallback(gpu: int, /) -> str | None: ...

class CudaDevice:
    name: str
    uuid: str
    pci_bus_id: str
    total_memory: int
    gpudirect: bool
    dma_buf: bool
    needs_flush: bool
    can_flush: bool
    def __init__(self, gpu: int, /) -> None: ...

class CudaMemory:
    address: int
    size: int
    fd: int
    def __init__(self, gpu: int, size: int, shared: bool, /) -> None: ...
    @staticmethod
    def attach(gpu: int, size: int, fd: int, /) -> CudaMemory: ...

class CudaStreams:
    def on(self, gpu: int, /) -> int: ...
    def wait(self) -> None: ...

# DLPack

class ImportedTensor:
    address: int
    flags: int
    type: tuple[int, int, int]
    shape: list[int]
    strides: list[int] | None
    def __init__(self, capsule: object, /) -> None: ...

def export_versioned(
    owner: object,
    address: int,
    device: tuple[int, int],
    type: tuple[int, int, int],
    shape: Sequence[int],
    strides: Sequence[int],
    /,
) -> object: ...

export_legacy = export_versioned

# Engine

MAX_BLOCKS: int
MAX_BLOCK_SIZE: int

class Serving(Enum):
    NOTHING = 0
    BLOCKS = 1
    RANGES = 2

class NoticeKind(Enum):
    WHOLE = 0
    FAILED = 1
    LINK_DOWN = 2
    LINK_DAMAGED = 3
    UNAVAILABLE = 4

class Notice:
    kind: NoticeKind
    handle: int
    link: int
    peer: int
    text: str

class Inlet: ...
class Outlet: ...

def tcp_inlet(fd: int, timeout: float) -> Inlet: ...
def tcp_outlet(fd: int, timeout: float) -> Outlet: ...
def block_checksums(region: Region, block_size: int) -> bytes: ...

class Runtime:
    def add_inlet(self, peer: int, device: str, end: Inlet) -> int: ...
    def add_outlet(self, peer: int, device: str, end: Outlet) -> int: ...
    def drop_peer(self, peer: int) -> None: ...
    def open(
        self,
        key: int,
        region: Region,
        block_size: int,
        serving: Serving,
        origin: int,
        window: int,
        held: Sequence[tuple[int, int]],
        checksums: bytes,
    ) -> int: ...
    def follow(
        self,
        handle: int,
        epoch: int,
        algorithm: Algorithm,
        size: int,
        rank: int,
        first_block: int,
        senders: Sequence[tuple[int, int]],
        verify: bool,
    ) -> None: ...
    def attach(self, handle: int, link: int) -> bool: ...
    def detach(self, handle: int) -> None: ...
    # Bytes held, bytes received, blocks received, blocks that had waited for their link.
    def progress(self, handle: int) -> tuple[int, int, int, int]: ...
    def wait_held(self, handle: int, start: int, stop: int, seconds: float) -> int: ...
    # Rows of (peer, device, inbound, path, bytes).
    def traffic(self, handle: int) -> list[tuple[int, str, bool, str, int]]: ...
    # The same rows, and whether the region was written to.
    def close(
        self, handle: int, grace: float
    ) -> tuple[list[tuple[int, str, bool, str, int]], bool]: ...
    def collect(self, seconds: float) -> list[Notice]: ...
    def shutdown(self) -> None: ...

# Control

class Planner:
    def __init__(self, algorithm: Algorithm, size: int, block_size: int) -> None: ...
    def add_source(self, node: int) -> None: ...
    def add_receivers(self, nodes: Sequence[int], relay: bool = True) -> None: ...
    def finish(self, node: int) -> None: ...
    def remove(self, node: int) -> None: ...
    def blame(self, receiver: int, sender: int) -> None: ...
    def observe(self, node: int, progress: tuple[int, int, int, int], seconds: float) -> None: ...
    def has_holder(self) -> bool: ...
    # Rows of (node, epoch, algorithm, size, rank, first block, senders); stranded; slow.
    def take_changes(
        self,
    ) -> tuple[
        list[tuple[int, int, int, int, int, int, list[tuple[int, int]]]], list[int], list[int]
    ]: ...

def choose_schedule(
    size: int, nodes: int, algorithm: Algorithm, block_size: int = 0, rdma: bool = False
) -> tuple[Algorithm, int]: ...

class Switchboard:
    def add(self, fd: int, timeout: float, heartbeat: float) -> int: ...
    def set_heartbeat(self, channel: int, heartbeat: float) -> None: ...
    def send(self, channel: int, message: bytes) -> None: ...
    def hang_up(self, channel: int) -> None: ...
    # Rows of (channel, closed, the message or why it closed).
    def collect(self, seconds: float) -> list[tuple[int, bool, bytes]]: ...
    def shutdown(self) -> None: ...

# Verbs

class VerbsError(Exception): ...

class VerbsPort:
    device: str
    sysfs: str
    error: str
    reliable: bool
    port: int
    state: int
    ethernet: bool
    mtu: int
    lid: int
    max_message: int
    gids: dict[int, list[int]]

def verbs_ports() -> list[VerbsPort]: ...
def memlock_limit() -> int | None: ...

class Rail:
    def __init__(
        self,
        device: str,
        port: int,
        gid_index: int,
        traffic_class: int,
        service_level: int,
        pkey_index: int,
        require_gpudirect: bool,
        /,
    ) -> None: ...
    def notes(self, region: Region, /) -> str | None: ...
    def registration_seconds(self, region: Region, /) -> float: ...
    # Registers the region's first allocation, and names the rung that it got.
    def path(self, region: Region, /) -> str: ...

class Endpoint:
    def __init__(self, rail: Rail, inlet: bool, timeout: float, /) -> None: ...
    def address(self) -> bytes: ...
    def connect(self, peer: bytes, /) -> None: ...
    def probe(self) -> None: ...
    def into_inlet(self, fd: int, /) -> Inlet: ...
    def into_outlet(self, fd: int, /) -> Outlet: ...
