"""A replica starts its first forward pass while the weights are arriving.

    python examples/early_start.py source
    python examples/early_start.py replica --leader HOST:PORT

Both print the same fingerprint of their logits.
"""

import argparse
import time

from common import MODEL, empty_model, logits_of
from transformers import AutoModelForCausalLM

import rdmap2p


def source(options: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model)
    print("logits", logits_of(model), flush=True)
    with rdmap2p.lead(address=options.address, port=options.port) as node:
        print("leader", node.address, flush=True)
        node.publish("model", model).wait(nodes=1)


def replica(options: argparse.Namespace) -> None:
    model = empty_model(options.model)
    with rdmap2p.join(leader=options.leader, address=options.address) as node:
        start = time.monotonic()
        pull = node.fetch("model", into=model)
        rdmap2p.gate_forward(model, pull)
        model.model.layers[0].register_forward_hook(
            lambda *_: print(f"first layer ran after {time.monotonic() - start:.2f} s", flush=True)
        )
        print("logits", logits_of(model))
        print(f"last layer arrived after {pull.wait().seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["source", "replica"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--address", help="this node's own address")
    parser.add_argument("--port", type=int, help="the source's port; 0 takes any")
    parser.add_argument("--leader", default="127.0.0.1", help="the address that the source prints")
    arguments = parser.parse_args()
    (source if arguments.role == "source" else replica)(arguments)
