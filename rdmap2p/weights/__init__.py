"""Models as byte ranges, and the memory and files that hold them on a node."""

from rdmap2p._units import format_size, parse_size
from rdmap2p.weights.allocate import Allocate, arena_tensors, stream_batches
from rdmap2p.weights.cache import RegionCache
from rdmap2p.weights.folder import Folder
from rdmap2p.weights.gate import gate_forward
from rdmap2p.weights.hashing import digests
from rdmap2p.weights.hub import resolve_model
from rdmap2p.weights.in_place import InPlace
from rdmap2p.weights.manifest import MAX_MANIFEST_BYTES, Manifest, TensorEntry
from rdmap2p.weights.partial import clear_partials
from rdmap2p.weights.payload import Destination, Payload
from rdmap2p.weights.source import open_model, open_source

__all__ = [
    "MAX_MANIFEST_BYTES",
    "Allocate",
    "Destination",
    "Folder",
    "InPlace",
    "Manifest",
    "Payload",
    "RegionCache",
    "TensorEntry",
    "arena_tensors",
    "clear_partials",
    "digests",
    "format_size",
    "gate_forward",
    "open_model",
    "open_source",
    "parse_size",
    "resolve_model",
    "stream_batches",
]
