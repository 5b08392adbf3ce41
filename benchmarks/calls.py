"""Everything that users call, by command and from Python, on one line and on a file, in CPU time on one thread.

A share is the time that the model's matrix products alone would take, over the time that the call took. Those products
are counted from the weights and the real tokens, with no padding, and run at this machine's best float32 rate.
Attention and the stacks' charts are not counted, so long lines lower the share of a model that has them.
The models are untrained, so a translation runs to its length limit, unless --translator gives a trained one.
"""

import argparse
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import cas_lstm_plugins
from benchmarks.timing import machine
from cas_lstm_plugins.architectures import find_architecture
from cas_lstm_plugins.inference.building import build_models, model_config
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM
from cas_lstm_plugins.models import MODELS
from cas_lstm_plugins.models.base import DataShape
from cas_lstm_plugins.models.weights import write_weights
from cas_lstm_plugins.ops.linear import RepeatedProduct, kernels_pay
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import DataManifest, ExportManifest, read_manifest, write_manifest
from cas_lstm_plugins.storage.model_folder import WEIGHTS, read_model_folder
from cas_lstm_plugins.text.files.reading import read_lines

NEW_TOKENS = 25  # of each sample
LONG_LINE_EVERY = 50
SENTENCES_IN_A_LONG_LINE = 5
# The call, the architecture, and the lines in its file, which are a few seconds' work.
CASES = [
    ("translate", "cas_lstm_small", 300),
    ("translate", "stack_transformer_europarl_240", 20),
    ("score", "mogrifier_lm_small", 1000),
    ("score", "stack_transformer_lm_small", 1000),
    ("score", "mogrifier_lm_ptb", 200),
    ("generate", "mogrifier_lm_small", 500),
    ("generate", "stack_transformer_lm_small", 500),
    ("generate", "mogrifier_lm_ptb", 100),
    ("classify", "cas_classifier_tiny", 3000),
    ("classify", "cas_classifier_sst2", 1000),
    ("embed", "mogrifier_lm_small", 1000),
    ("embed", "stack_transformer_lm_ptb", 500),
    ("syntax", "stack_transformer_lm_small", 500),
    ("syntax", "mogrifier_lm_ptb", 100),
    ("parse", "stack_transformer_lm_small", 500),
    ("parse", "stack_transformer_lm_ptb", 300),
]


def export_untrained(data: Path, arch: str, out: Path, **options: object) -> Path:
    """Write what `casctl export` would for a model with fresh weights, and give its folder."""
    manifest = read_manifest(data, DataManifest)
    details = manifest.details
    shape = DataShape(manifest.vocab_size, classes=len(details.get("labels", ())), sides=details.get("sides", 1))
    config = dataclasses.replace(model_config(arch, options), **options)
    torch.manual_seed(0)
    model = MODELS[find_architecture(arch).model].build(config, shape)
    if shape.classes:
        manifest = dataclasses.replace(manifest, details=details | {"temperature": 1.0})
    out.mkdir()
    write_weights(model.state_dict(), out / WEIGHTS)
    data_folder.copy_vocabulary(data, out)
    exported = ExportManifest(
        **manifest.inherited(),
        arch=arch,
        data=data_folder.reference(data, manifest),
        model={"_name": arch, **dataclasses.asdict(config)},
        updates=[0],
        exported_by=cas_lstm_plugins.__version__,
    )
    write_manifest(out, exported)
    return out


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of this process and of any that `work` waits for."""
    before = time.process_time() + sum(os.times()[2:4])
    work()
    return time.process_time() + sum(os.times()[2:4]) - before


def command_seconds(*words: object) -> float:
    command = [sys.executable, "-m", "casctl", *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return cpu_seconds(lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL))


def best_rate() -> float:
    """Multiply-adds a second, of a large product whose weight is packed."""
    x = torch.randn(512, 512)
    multiply = functools.partial(RepeatedProduct(torch.randn(2048, 512), len(x)), x)
    return x.numel() * 2048 / min(cpu_seconds(multiply) for _ in range(20))


def write(path: Path, lines: Sequence[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def as_cell(line: str) -> str:
    """Without the tabs and quotes that a table would read as its own."""
    return " ".join(line.replace('"', "").split())


def with_long_lines(lines: Sequence[str], count: int) -> list[str]:
    """The first `count` lines, a few of which are joined to those after them."""
    spans = (SENTENCES_IN_A_LONG_LINE if n % LONG_LINE_EVERY == LONG_LINE_EVERY // 2 else 1 for n in range(count))
    return [" ".join(lines[n : n + span]) for n, span in enumerate(spans)]


class Call:
    """One call of one model on some lines: as a command's words, as a function, and as a count of multiply-adds."""

    def __init__(self, name: str, folder: Path, model: Any, lines: list[str], scratch: Path) -> None:
        self._name = name
        self._folder = read_model_folder(folder, "best")
        self._vocabulary = self._folder.vocabulary
        self._lines = lines
        scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.words: list[object] = [name, folder, "--input", write(scratch / "input.txt", lines)]
        self.run = functools.partial(getattr(model, name), lines)
        if name == "embed":
            self.words += ["--output", scratch / "vectors.npz"]
        elif name == "generate":
            self.words = [name, folder, "--samples", len(lines), "--max-tokens", NEW_TOKENS, "--seed", 1]
            self.run = functools.partial(model.generate, samples=len(lines), max_tokens=NEW_TOKENS, seed=1)
        elif name == "syntax":
            backwards = [" ".join(reversed(line.split())) + " ." for line in lines]
            pairs = write(scratch / "pairs.tsv", ["good\tbad", *map("\t".join, zip(lines, backwards, strict=True))])
            self._lines = lines + backwards
            self.words = [name, folder, pairs]
            self.run = functools.partial(model.syntax, pairs)

    def _tokens(self, lines: Sequence[str]) -> int:
        return sum(len(tokens) + 1 for tokens in self._vocabulary.encode(lines))

    def _per_token(self, module: torch.nn.Module, predicts: bool) -> int:
        """Each matrix counts once. One with a row for each symbol is looked up, unless it `predicts`."""
        matrices = [weight for weight in module.parameters() if weight.dim() == 2]
        by_symbol = [weight.numel() for weight in matrices if len(weight) == len(self._vocabulary.pieces)]
        return sum(map(torch.numel, matrices)) - sum(by_symbol) + (by_symbol[-1] if predicts else 0)

    def multiply_adds(self, results: Any) -> int:
        [network] = build_models([self._folder], "cpu")
        if self._name == "translate":
            reading = self._per_token(network.encoder, predicts=False) * self._tokens(self._lines)
            return reading + self._per_token(network.decoder, predicts=True) * DEFAULT_BEAM * self._tokens(results)
        if self._name == "classify":
            return self._per_token(network.sentences, predicts=False) * self._tokens(self._lines)
        if self._name == "parse":  # it needs only the layers below the stack, and the stack's actions
            first = network.config.layers_with_stack("decoder")[0]
            needed = network.decoder.layers[:first].append(network.decoder.layers[first].self_attn.stack.actions)
            return self._per_token(needed, predicts=False) * self._tokens(self._lines)
        tokens = self._tokens(results if self._name == "generate" else self._lines)
        return self._per_token(network, predicts=self._name in ("score", "generate", "syntax")) * tokens


def preprocess_rows(source: Path, target: Path, scratch: Path) -> Iterator[str]:
    """Makes the data folder `scratch / task` for each task."""
    texts = list(read_lines(target))
    table = [f"{as_cell(text)}\t{len(text) % 2}" for text in texts]
    inputs = {
        "translation": ((source, target), 8000),
        "lm": ((target,), 10_000),
        "classification": ((write(scratch / "labelled.tsv", ["text\tlabel", *table]),), 20_000),
    }
    for task, (files, size) in inputs.items():
        words = ["preprocess", task, "--train", *files, "--vocab-size", size, "--valid-size", 100]
        by_command = command_seconds(*words, "--out", scratch / task)
        options = {"train": files if len(files) > 1 else files[0], "vocab_size": size, "valid_size": 100}
        in_python = cpu_seconds(
            functools.partial(cas_lstm_plugins.preprocess, task, out=scratch / f"{task}2", **options)
        )
        yield f"| `preprocess` | {task} | | | {len(texts):,} | {in_python:.1f} s | {by_command:.1f} s |"


def model_row(name: str, folder: Path, lines: list[str], rate: float, scratch: Path) -> str:
    model = cas_lstm_plugins.load(folder, device="cpu")
    Call(name, folder, model, lines[:3], scratch).run()  # loads the kernels, and packs the weights
    whole = Call(name, folder, model, lines, scratch)
    results: list[Any] = []
    in_python = cpu_seconds(lambda: results.append(whole.run()))
    by_command = command_seconds(*whole.words)
    products = whole.multiply_adds(results[0]) / rate

    one = Call(name, folder, model, lines[1:2], scratch)
    one_products = one.multiply_adds(one.run()) / rate
    one_in_python = min(cpu_seconds(one.run) for _ in range(3))
    one_by_command = command_seconds(*one.words)
    cells = [
        f"{1000 * one_in_python:.1f} ms, {one_products / one_in_python:.0%}",
        f"{one_by_command:.1f} s",
        f"{len(lines):,}",
        f"{in_python:.1f} s, {products / in_python:.0%}",
        f"{by_command:.1f} s, {products / by_command:.0%}",
    ]
    return f"| `{name}` | `{read_model_folder(folder, 'best').manifest.arch}` | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument("train", type=Path, nargs=2, help="parallel text to preprocess, such as 20,000 Europarl pairs")
    parser.add_argument("test", type=Path, nargs=2, help="other text in those languages, such as a newstest")
    parser.add_argument("--translator", type=Path, help="a trained cas_lstm_small")
    parser.add_argument("--calls", nargs="+", choices=sorted({name for name, _, _ in CASES}), help="only these")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rate = best_rate()
    with torch.no_grad():  # as in a process that has been at work for a while
        kernels_pay(torch.empty(1), tokens=sys.maxsize)
    print(f"{machine(gpu=False)}; products at {2 * rate / 1e9:.0f} GFLOP/s\n")
    print("| Call | Model | One line, Python | One line, command | Lines | File, Python | File, command |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for row in preprocess_rows(*args.train, scratch):
            print(row, flush=True)
        sources, targets = (list(map(as_cell, read_lines(path))) for path in args.test)
        folders = {"cas_lstm_small": args.translator} if args.translator else {}
        for name, arch, count in CASES:
            if args.calls and name not in args.calls:
                continue
            if arch not in folders:
                folders[arch] = export_untrained(scratch / find_architecture(arch).task, arch, scratch / arch)
            lines = with_long_lines(sources if name == "translate" else targets, count)
            print(model_row(name, folders[arch], lines, rate, scratch), flush=True)


if __name__ == "__main__":
    main()
