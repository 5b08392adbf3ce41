"""The cells against cuDNN, and an update of each paper's model. The functions yield names and seconds."""

import functools
import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import cells
from benchmarks.gpu.correctness import verdicts_in
from benchmarks.timing import median_seconds
from benchmarks.whole.trainers import build_trainer, stock_lstm_words, training_words
from cas_lstm_plugins.architectures import ARCHITECTURES

_Times = Iterator[tuple[str, float]]
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# By corpus, with those that have a goal first.
PAPER_MODELS = {
    "ptb": ["mogrifier_lm_ptb", "stack_transformer_lm_ptb"],
    "iwslt": ["cas_lstm_iwslt_de_en", *(f"stack_transformer_europarl_{width}" for width in (360, 240, 160))],
    "wmt": ["cas_lstm_wmt_en_de", "stack_transformer_base"],
    "wikitext": ["mogrifier_lm_wikitext2"],
    "pairs": ["cas_classifier_snli", "cas_classifier_mnli", "cas_classifier_quora"],
    "sentences": ["cas_classifier_sst2", "cas_classifier_sst5"],
    "reversal": ["stack_transformer_lm_cfl", "stack_rnn_lm_cfl", "stack_rnn_lm_rns", "stack_transformer_lm_question"],
    "copy": ["mogrifier_reverse_copy"],
    "characters": [f"mogrifier_lm_{name}" for name in ("ptb_char", "mwc_en", "mwc_fi", "enwik8", "enwik8_96m")],
}
AGAINST_LSTM = ("cas_lstm_iwslt_de_en", "cas_lstm_wmt_en_de")
AGAINST_NO_STACK = ("stack_transformer_lm_ptb", "stack_transformer_europarl_360")
WHOLE_RUN = "mogrifier_lm_ptb"

_SMALL_TRANSFORMER = "--embed-dim 16 --ffn-dim 16 --attention-heads 2 --max-tokens 90"
_SMALL_MOGRIFIER = "--hidden-size 16 --mogrifier-rank 4 --batch-size 2"
_SMALL_FLAGS = {  # by registered model
    "cas_lstm": "--encoder-hidden-size 16 --decoder-hidden-size 16 --encoder-embed-dim 16 --decoder-embed-dim 16 "
    "--max-tokens 90",
    "stack_transformer": _SMALL_TRANSFORMER,
    "stack_transformer_lm": _SMALL_TRANSFORMER,
    "stack_rnn_lm": "--max-tokens 90",
    "mogrifier_lm": f"{_SMALL_MOGRIFIER} --tokens-per-sample 8 --valid-streams 2",
    "mogrifier_seq2seq": _SMALL_MOGRIFIER,
    "cas_classifier": "--hidden-size 16 --head-size 16 --batch-size 8",
}


def with_verdicts(timing: Callable[..., _Times], *arguments: object) -> Iterator[tuple[str, float | list[str]]]:
    """What `timing` yields, and after each time, the "verdicts" so far on the fast paths that were timed."""
    log = io.StringIO()
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(levelname)s | %(name)s | %(message)s"))
    logger = logging.getLogger("cas_lstm_plugins")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for result in timing(*arguments):
        yield result
        yield "verdicts", verdicts_in(log.getvalue())


def cell_name(kind: type, shape: Sequence[int], precision: str) -> str:
    return f"{kind.__name__} at {tuple(shape)}, {precision}"


def baseline_of(name: str) -> str:
    return f"baseline of {name}"


def validation_of(arch: str) -> str:
    return f"validation of {arch}"


def time_cells(device: str, precisions: Sequence[str], small: bool) -> _Times:
    """Forward and backward at the shapes of `benchmarks.cells`, beside `torch.nn.LSTM` in the same precision."""
    for precision in precisions:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        where = {"device": device, "dtype": _DTYPES[precision]}
        for kind, layers, options, shape, _ in cells.CASES:
            steps, batch, width = (4, 2, 96) if small else shape
            x = torch.randn(steps, batch, width, **where, requires_grad=True)
            d_output = torch.randn_like(x)
            modules = [torch.nn.LSTM(width, width, layers), kind(width, width, layers, **options)]
            works = [functools.partial(cells.forward_and_backward, cell.to(**where), x, d_output) for cell in modules]
            theirs, ours = median_seconds(works, repeats=3 if small else 20)
            name = cell_name(kind, shape, precision)
            yield baseline_of(name), theirs
            yield name, ours


def _update_seconds(trainer: Any, updates: int) -> float:
    """The mean over the epoch's first updates, once their kernels are compiled and their graphs captured."""
    batches = trainer.get_train_iterator(1).next_epoch_itr()
    per_update = trainer.cfg.optimization.update_freq[0]
    groups = [list(itertools.islice(batches, per_update)) for _ in range(max(updates // per_update, 1))]
    trainer.begin_epoch(1)

    def train() -> None:
        for group in groups:
            trainer.train_step(group)

    return median_seconds([train], repeats=3, warmup=2)[0] / len(groups)


def _validation_seconds(trainer: Any) -> float:
    def validate() -> None:
        trainer.begin_valid_epoch(1)
        for batch in trainer.get_valid_iterator("valid").next_epoch_itr(shuffle=False):
            trainer.valid_step(batch)

    trainer.task.load_dataset("valid")
    return median_seconds([validate], repeats=1, warmup=1)[0]


def _words(data: Path, arch: str, precision: str, small: bool, *flags: str) -> list[str]:
    shrinking = [*_SMALL_FLAGS[ARCHITECTURES[arch].model].split(), "--update-freq", "1"] if small else []
    return training_words(data, arch, *shrinking, *flags, precision=precision)


def time_updates(data: Path, archs: Sequence[str], precision: str, small: bool) -> _Times:
    """Through fairseq's trainer, with each architecture's preset. Also the baselines that its goal needs."""
    updates = 1 if small else 8
    for arch in archs:
        words = _words(data, arch, precision, small)
        trainer = build_trainer(words)
        yield arch, _update_seconds(trainer, updates)
        if arch == WHOLE_RUN:
            yield validation_of(arch), _validation_seconds(trainer)
        del trainer  # its memory on the GPU
        if arch in AGAINST_LSTM:
            yield baseline_of(arch), _update_seconds(build_trainer(stock_lstm_words(words)), updates)
        if arch in AGAINST_NO_STACK:
            plain = _words(data, arch, precision, small, "--stack", "none")
            yield baseline_of(arch), _update_seconds(build_trainer(plain), updates)
