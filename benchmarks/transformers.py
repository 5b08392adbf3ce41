"""A transformer of stack_transformer_lm_ptb's sizes in plain torch, with each stack and with none."""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import median_seconds
from cas_lstm_plugins.nn import StackAttention

WIDTH, WORDS, TOKENS = 256, 10_002, 512
VALUE_DIMS = {"none": 0, "superposition": 511, "nondeterministic": 10}
# The middle of each tenth of the Penn Treebank's training tokens, by the length of their sentence.
LENGTHS = (11, 16, 19, 22, 25, 27, 30, 33, 37, 45)


class Layer(nn.Module):
    def __init__(self, stack: StackAttention | None) -> None:
        super().__init__()
        self.attention = stack or nn.MultiheadAttention(WIDTH, 8, 0.1, batch_first=True)
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        hidden = (nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), self.dropout, nn.Linear(4 * WIDTH, WIDTH))
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), *hidden, self.dropout)

    def forward(self, x: Tensor, padding: Tensor, later: Tensor) -> Tensor:
        y = self.norm(x)
        if isinstance(self.attention, StackAttention):
            y = self.attention(y, padding)
        else:
            y = self.attention(y, y, y, padding, need_weights=False, attn_mask=later)[0]
        x = x + self.dropout(y)
        return x + self.feed_forward(x)


class Model(nn.Module):
    def __init__(self, kind: str, backend: str) -> None:
        super().__init__()
        stack = None if kind == "none" else StackAttention(WIDTH, kind, value_dim=VALUE_DIMS[kind], backend=backend)
        self.embed, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        nn.init.normal_(self.embed.weight, std=WIDTH**-0.5)
        self.layers = nn.ModuleList(Layer(stack if depth == 2 else None) for depth in range(5))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of tokens [B, 1 + n], of which 0 is padding."""
        x, targets = self.embed(tokens[:, :-1]), tokens[:, 1:]
        later = x.new_ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        for layer in self.layers:
            x = layer(x, targets == 0, later)
        return F.cross_entropy(
            F.linear(self.norm(x), self.embed.weight).flatten(0, 1), targets.flatten(), ignore_index=0
        )


def train(model: Model, optimizer: torch.optim.Optimizer, batches: list[Tensor]) -> None:
    for tokens in batches:
        model(tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()


def training(args: argparse.Namespace) -> bool:
    batches = [torch.randint(1, WORDS, (TOKENS // n, n + 1), device=args.device) for n in LENGTHS]
    for tokens in batches:
        tokens[0, -1] = 0  # real batches have a little padding
    models = [Model(kind, args.backend).to(args.device) for kind in VALUE_DIMS]
    works = [functools.partial(train, model, torch.optim.Adam(model.parameters(), 1e-4), batches) for model in models]
    on_cpu = args.device.type == "cpu"
    seconds = median_seconds(works, args.repeats or (5 if on_cpu else 30), warmup=1)
    target = 1.10 if on_cpu else 1.25
    print(f"| Stack in layer 3 of 5 | An update | Ratio | Target |\n{'|---' * 4}|")
    for kind, own in zip(VALUE_DIMS, seconds, strict=True):
        print(f"| {kind} | {1e3 * own / len(batches):.1f} ms | {own / seconds[0]:.2f} | {target:.2f} |")
    return max(seconds) > target * seconds[0]
