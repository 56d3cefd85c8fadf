"""The work that overhead is measured on."""

from collections.abc import Callable

import torch
from torch import nn

Work = Callable[[], object]


def training_step(device: torch.device) -> Work:
    """A 2-layer transformer of width 128, on a batch of 8 by 64 tokens, with AdamW."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens, targets = torch.randint(1000, (2, 8, 64), device=device)

    def step() -> None:
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def tiny_operators(device: torch.device) -> Work:
    x = torch.ones(16, device=device)
    return lambda: (x * 2 + 1).sum()


def tiny_lookups(device: torch.device) -> Work:
    table, rows = torch.ones(100, device=device), torch.arange(16, device=device)
    return lambda: (table[rows] + 1).sum()
