"""The stack operators against one transformer layer: forward plus backward, float32. Exits 1 if a target is missed."""

import argparse
import sys
from collections.abc import Callable

import torch
from timing import machine, median_seconds

from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack
from cas_lstm_plugins.ops.backends import choose_backend

STATES = SYMBOLS = 3
TARGETS = {(16, 25): 0.4, (8, 50): 1.0}
WIDE, WIDE_TARGET = 256, 1.5
LENGTHS = (16, 32, 64, 128, 256, 512)


def differentiated(function: Callable[..., torch.Tensor], *inputs: torch.Tensor, parameters=()) -> Callable[[], object]:
    leaves = [tensor.requires_grad_() for tensor in (*inputs, *parameters)]
    d_output = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, d_output)


def layer(batch: int, steps: int) -> Callable[[], object]:
    module = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return differentiated(module, torch.randn(batch, steps, 256), parameters=list(module.parameters()))


def nondeterministic(batch: int, steps: int, width: int, backend: str) -> Callable[[], object]:
    actions = torch.randn(batch, steps, STATES, SYMBOLS, STATES * (2 * SYMBOLS + 1))
    inputs = (actions, torch.randn(batch, steps, width), torch.randn(width))
    return differentiated(lambda *given: nondeterministic_stack(*given, backend=backend), *inputs)


def superposition(batch: int, steps: int, width: int, backend: str) -> Callable[[], object]:
    inputs = (torch.randn(batch, steps, 3).softmax(2), torch.randn(batch, steps, width))
    return differentiated(lambda *given: superposition_stack(*given, backend=backend), *inputs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--longest", type=int, default=LENGTHS[-1], help="where the table of growth ends")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_default_device(None if args.device.type == "cpu" else args.device)
    torch.manual_seed(0)
    print(f"{machine()}, {args.device}, back end {choose_backend(args.backend, args.device)}\n")
    print(f"| (B, n) | Layer | Stack, m = 10 | Ratio | Target | m = {WIDE} | Ratio to m = 10 | Target |\n{'|---' * 8}|")
    missed = False
    for shape, target in TARGETS.items():
        works = [layer(*shape), *(nondeterministic(*shape, width, args.backend) for width in (10, WIDE))]
        theirs, narrow, wide = (1e3 * seconds for seconds in median_seconds(works, args.repeats))
        print(
            f"| {shape} | {theirs:.1f} ms | {narrow:.2f} ms | {narrow / theirs:.2f} | {target} "
            f"| {wide:.2f} ms | {wide / narrow:.2f} | {WIDE_TARGET} |"
        )
        missed |= narrow / theirs > target or wide / narrow > WIDE_TARGET

    print(f"\n| n, with B = 2 | Layer | Nondeterministic, m = 10 | Superposition, m = 511 |\n{'|---' * 4}|")
    for steps in (length for length in LENGTHS if length <= args.longest):
        works = [
            layer(2, steps),
            nondeterministic(2, steps, 10, args.backend),
            superposition(2, steps, 511, args.backend),
        ]
        seconds = median_seconds(works, max(3, args.repeats * 16 // steps), warmup=1)
        print(f"| {steps} | {' | '.join(f'{1e3 * part:,.1f} ms' for part in seconds)} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
