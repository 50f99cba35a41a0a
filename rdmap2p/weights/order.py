"""Layer order: the order in which a forward pass needs tensors, judged from their names alone.

Names are all that a module, a mapping and a checkpoint of one model have in common, and every
holder of a model must lay it out alike.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

_DIGITS = "0123456789"
_NUMBER = re.compile(r"[0-9]+")

# Among the parts of one module. The first pattern that matches gives the rank; others get "3".
_EMBEDDING = "0"
_RANKS = (
    ("6", re.compile(r"(^|_)head$|^(embed_out|output|classifier|cls|fc|score|pooler|proj_out)$")),
    (_EMBEDDING, re.compile(r"embed|^(emb|tok_emb|pos_emb|wte|wpe|shared|stem|cls_token)$")),
    ("1", re.compile(r"^(vision|visual|audio)|^(input|pre)_")),
    ("2", re.compile(r"encoder$|projector$")),
    ("5", re.compile(r"^final|^(norm|norm_f|ln_f|ln_post|layer_?norm|output_norm)$")),
)


def _padded(digits: str) -> str:
    """Sorts as its number does."""
    return chr(0x30 + min(len(digits), 64)) + digits


@functools.lru_cache(maxsize=4096)
def _stem_key(stem: str) -> str:
    lowered = stem.lower()
    rank = next((rank for rank, pattern in _RANKS if pattern.search(lowered)), "3")
    return rank + _NUMBER.sub(lambda number: _padded(number[0]), stem)


class _PartKeys(dict[str, str]):
    def __missing__(self, part: str) -> str:
        stem = part.rstrip(_DIGITS)
        if len(stem) == len(part):
            key = "\0" + _stem_key(stem)
        else:
            # Marked with \1, and never ranked: `fc1` and `norm2` are layers, not the head.
            key = f"\0003{_stem_key(stem)[1:]}\1{_padded(part[len(stem) :])}"
        self[part] = key
        return key


def _sort_key(name: str, parts: _PartKeys) -> str:
    key = "".join(map(parts.__getitem__, name.split(".")))
    # An embedding leads the whole model, wherever it is nested, unless a layer contains it.
    embedding = key.find("\0" + _EMBEDDING)
    return key if embedding >= 0 and "\1" not in key[:embedding] else "\2" + key


@functools.lru_cache(maxsize=2)  # A trainer sends the same names again and again.
def _sorted(names: tuple[str, ...]) -> tuple[str, ...]:
    parts = _PartKeys()
    return tuple(sorted(names, key=lambda name: _sort_key(name, parts)))


def in_layer_order(names: Iterable[str]) -> tuple[str, ...]:
    """Embeddings, then the layers by number, then the final norm and the head."""
    return _sorted(tuple(names))
