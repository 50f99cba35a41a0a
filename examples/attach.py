"""A serving process uses a worker's copy of a model, without copying it.

rdmap2p up --name demo --workers 2
rdmap2p scale-out HuggingFaceTB/SmolLM2-135M-Instruct --cluster demo
python examples/attach.py
rdmap2p down --name demo
"""

import argparse

import torch
from common import MODEL, empty_model, logits_of
from transformers import AutoTokenizer

import rdmap2p


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()

    state = {name: torch.from_dlpack(view) for name, view in rdmap2p.attach(options.model).items()}
    model = empty_model(options.model)
    # `assign` keeps the worker's memory. The checkpoint omits the tied head, so tie it again.
    model.load_state_dict(state, assign=True, strict=False)
    model.tie_weights()
    own = {tensor.data_ptr() for tensor in model.parameters()}
    if own != {tensor.data_ptr() for tensor in state.values()}:
        raise SystemExit(f"the worker's tensors are not those of {options.model}")
    model.to(model.lm_head.weight.device)  # The rotary tables join the weights.

    print("logits", logits_of(model))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3, do_sample=False)[0]))


if __name__ == "__main__":
    main()
