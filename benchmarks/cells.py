"""Our cells against torch.nn.LSTM of the same sizes: forward plus backward, float32. Exits 1 on a missed target."""

import argparse
import functools
import sys

import torch
from timing import machine, median_seconds

from cas_lstm_plugins.nn import CASLSTM, MogrifierLSTM
from cas_lstm_plugins.ops.backends import choose_backend

CASES = [  # module, layers, options, (T, B, d), target
    (CASLSTM, 3, {}, (30, 64, 300), 1.3),
    (CASLSTM, 3, {}, (30, 16, 256), 1.5),
    (MogrifierLSTM, 1, {"rounds": 5, "rank": 84}, (70, 32, 900), 1.7),
    (MogrifierLSTM, 1, {"rounds": 5, "rank": 24}, (30, 16, 256), 2.4),
]


def forward_and_backward(module: torch.nn.Module, x: torch.Tensor, d_output: torch.Tensor) -> None:
    module.zero_grad()
    x.grad = None
    module(x)[0].backward(d_output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"{machine()}, {args.device}, back end {choose_backend(args.backend, args.device)}\n")
    print("| Module | (T, B, d) | torch.nn.LSTM | Ours | Ratio | Target |\n|---|---|---|---|---|---|")
    missed = False
    for kind, layers, options, shape, target in CASES:
        d = shape[2]
        x, d_output = torch.randn(shape, device=args.device, requires_grad=True), torch.randn(shape, device=args.device)
        modules = (torch.nn.LSTM(d, d, layers), kind(d, d, layers, **options, backend=args.backend))
        works = [functools.partial(forward_and_backward, module.to(args.device), x, d_output) for module in modules]
        theirs, ours = median_seconds(works, args.repeats)
        times = f"{theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms"
        print(f"| {kind.__name__} | {shape} | {times} | {ours / theirs:.2f} | {target} |")
        missed |= ours / theirs > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
