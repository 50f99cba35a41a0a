"""A small torch model with a tie, buffers and a stack of layers."""

import torch
from torch import nn

TOKENS = torch.tensor([1, 5, 7])


class Tiny(nn.Module):
    def __init__(self, seed, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.lm_head = nn.Linear(8, 20, bias=False)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0) for _ in range(3)
        )
        self.embed = nn.Embedding(20, 8)
        self.norm = nn.BatchNorm1d(8)
        self.norm(torch.randn(4, 8))
        self.register_buffer("scratch", torch.full((1,), seed), persistent=False)
        if tied:
            self.lm_head.weight = self.embed.weight
        self.eval()

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.linear(self.norm(hidden), self.lm_head.weight)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
