"""The worker's end of `rdmap2p.attach`."""

from __future__ import annotations

import socket
from pathlib import Path

from rdmap2p._errors import InputError
from rdmap2p.cluster import wire
from rdmap2p.cluster.endpoint import Endpoint
from rdmap2p.cluster.offers import FRAME_LIMIT, NoOffer, Offer, Wish
from rdmap2p.cluster.worker.store import Copy, Store
from rdmap2p.group.framing import receive_frame, send_frame


class Sharing:
    def __init__(self, home: Path, store: Store) -> None:
        self._store = store
        self._endpoint = Endpoint(home, self._serve)

    def _serve(self, caller: socket.socket) -> None:
        wish: Wish = wire.decode(receive_frame(caller, FRAME_LIMIT), Wish)
        copies = self._store.all()
        for copy in copies:
            meant = wish.name == copy.model.name or wish.path in (copy.origin, copy.where)
            if meant and copy.intact() and _offer(caller, copy):
                return
        caller.sendall(b"\0")
        send_frame(caller, wire.encode(NoOffer(names=[copy.model.name for copy in copies])))

    def close(self) -> None:
        self._endpoint.close()


def _offer(caller: socket.socket, copy: Copy) -> bool:
    descriptors, description = [], None
    if arena := getattr(copy.payload, "arena", None):
        try:
            copy.payload.commit()  # waits for a load to the GPU
            descriptor, description = arena.share()
        except InputError:  # private memory, or evicted meanwhile
            return False
        descriptors.append(descriptor)
    offer = Offer(
        name=copy.model.name,
        version=copy.model.version,
        tier=copy.tier,
        where=copy.where if arena else str(copy.root),
        manifest=copy.payload.manifest.encode(),
        arena=description,
    )
    socket.send_fds(caller, [b"\0"], descriptors)
    send_frame(caller, wire.encode(offer))
    return True
