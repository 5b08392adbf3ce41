"""What can be known to be wrong before the first update."""

import argparse
import re
import shlex
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from cas_lstm_plugins import devices
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.architectures.stacks import LINEAR_TIME_HINT
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families import Family
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.inference.metrics import METRICS
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.training import flags
from cas_lstm_plugins.training.flags import Flags

_RESERVED = {
    ("--arch",): "Give --arch before the `--`.",
    ("--save-dir",): "Use --out.",
    ("--finetune-from-model", "--restore-file", "--continue-once", "--init-weights"): "Use --init-from.",
    ("--source-lang", "--target-lang"): "The data folder sets the direction; preprocess it the other way.",
    ("--user-dir", "--log-format", "--checkpoint-suffix", "--no-save", "--no-last-checkpoints"): (
        "casctl depends on its own setting; to change it, run the line from --dry-run yourself."
    ),
    ("--reset-optimizer", "--reset-meters", "--reset-dataloader", "--reset-lr-scheduler"): (
        "It could overwrite the run's best checkpoint; start a new run from this one with --init-from."
    ),
    ("--no-save-optimizer-state",): "A run could not resume; `casctl export` gives a small copy of the weights.",
    ("--memory-efficient-bf16", "--memory-efficient-fp16", "--amp"): "Use --precision.",
    ("--tpu",): "casctl trains on CPUs and GPUs only.",
    ("--distributed-world-size", "--distributed-rank", "--distributed-init-method", "--distributed-port"): (
        "Use --processes and --nnodes."
    ),
    ("--batch-pieces",): "casctl derives it from the batch and the number of processes.",
    ("--num-batch-buckets",): "It is for TPUs, and fails with current numpy.",
}
RESERVED_FLAGS = frozenset().union(*_RESERVED)
_POSITIVE = ("lr", "update_freq", "batch_size", "log_interval", "save_interval", "validate_interval")
_FLAG = re.compile(r"--[a-z][a-z0-9-]*")
_NOT_A_VALUE = re.compile(r"-(?![\d.])")  # argparse would take it for another flag

# The flags that take free text and are plain settings all the same, with the form of that text.
_NUMBERS = r"[-+\d.eE,:'\"()\[\]{}\s]*|True|False"
_NAMES = r"[\w@#,+ -]*"
_FORMS = {
    **dict.fromkeys(["--lr", "--update-freq", "--max-tokens-valid", "--batch-size-valid"], _NUMBERS),
    **dict.fromkeys(["--adam-betas", "--adamax-betas", "--lamb-betas", "--adafactor-eps"], _NUMBERS),
    **dict.fromkeys(["--total-num-update", "--phase-ratio", "--epoch2lr", "--update2lr"], _NUMBERS),
    "--update-epoch-batch-itr": _NUMBERS,
    **dict.fromkeys(["--train-subset", "--valid-subset", "--gen-subset", "--shorten-data-split-list"], _NAMES),
    **dict.fromkeys(["--eval-bleu-detok", "--eval-bleu-remove-bpe", "--eval-bleu-tokenizer"], _NAMES),
    **dict.fromkeys(["--best-checkpoint-metric", "--distributed-backend"], _NAMES),
    **dict.fromkeys(["--eval-bleu-args", "--eval-bleu-detok-args"], r"[^/\\]*"),  # JSON
    "--task": r"cas_\w+|translation|language_modeling",  # other tasks read files that name further files
}
# These take no free text, and still reach outside the run.
_OUTWARD = {"--azureml-logging", "--use-plasma-view", "--bpe", "--help"}


def check_flags(flags: Flags) -> None:
    for names, remedy in _RESERVED.items():
        if given := flags.keys() & names:
            raise UserError(f"{min(given)} cannot be passed on to fairseq. {remedy}")


def check_paths(data: Path, words: Sequence[str]) -> None:
    for word in words:
        if "${" in word:
            raise UserError(f"fairseq would take the '${{' in {word} for a variable. Use a name without it.")
    if ":" in str(data.absolute()).removeprefix(data.absolute().drive):
        raise UserError(f"fairseq would split {data.absolute()} at the colon. Move the data to a path without one.")


def check_rate_suits_optimizer(preset: Flags, requested: Flags) -> None:
    if "--optimizer" not in requested or "--lr" in requested:
        return
    before, after = (" ".join(given["--optimizer"]).removeprefix("cas_") for given in (preset, requested))
    if before != after:  # our optimisers are faster forms of fairseq's, and take the same rates
        raise UserError(f"The preset's rate is for {before}. Give --lr with another --optimizer.")


def check_settings(args: argparse.Namespace, family: Family) -> None:
    _check_device(args)
    _check_selection(args, family)
    _check_ranges(args)


def _check_device(args: argparse.Namespace) -> None:
    import torch

    from cas_lstm_plugins.ops.backends import choose_backend
    from cas_lstm_plugins.ops.fast_paths import disabled_paths

    gpus = devices.GPUs() if args.cpu else devices.usable_gpus()
    choose_backend("auto", torch.device("cuda" if gpus.usable else "cpu"))
    disabled_paths()  # refuses a misspelt CAS_DISABLE
    if args.fp16 and not gpus.usable:
        raise UserError(
            "fp16 and its loss scaling need a GPU, and this run is on the CPU. Use --precision bf16 or fp32."
        )
    if args.bf16 and gpus.usable and not devices.has_tf32_and_bf16(gpus):
        raise UserError("A GPU here has no bf16 arithmetic, which began with Ampere. Use --precision fp16 or fp32.")


def _check_selection(args: argparse.Namespace, family: Family) -> None:
    metric = args.best_checkpoint_metric
    if metric not in family.validation_metrics(args):
        raise UserError(f"Validation reports no '{metric}'. Use --select-by.")
    higher_is_better = metric in METRICS and METRICS[metric].higher_is_better
    if higher_is_better != args.maximize_best_checkpoint_metric:
        raise UserError("These flags would keep the worst checkpoint as the best. Use --select-by.")


def _check_ranges(args: argparse.Namespace) -> None:
    from cas_lstm_plugins.plugin.criterions import check_penalty, check_samples
    from cas_lstm_plugins.plugin.optim.adam import check_factor
    from cas_lstm_plugins.plugin.optim.plateau import check_schedule
    from cas_lstm_plugins.plugin.tasks.training import check_training

    positive = [*_POSITIVE, "warmup_updates"] if args.lr_scheduler == "inverse_sqrt" else _POSITIVE
    for option in positive:
        given = getattr(args, option)
        values = given if isinstance(given, list) else [given]
        for value in values:
            if value is not None and not value > 0:
                raise UserError(f"{flag_name(option)} is {value}; it must be above 0.")
    if not str(args.max_tokens_valid or 0).isdecimal():  # fairseq's parser leaves this one as text
        raise UserError(f"--max-tokens-valid is {args.max_tokens_valid}; it must be a whole number.")
    if args.lr_scheduler == "cas_plateau":
        check_schedule(args)
    checks_by_option = {
        "min_gain": check_training,
        "l2_penalty": check_penalty,
        "softmax_samples": check_samples,
        "embedding_lr_factor": check_factor,
    }
    for option, check in checks_by_option.items():
        if hasattr(args, option):
            check(args)
    if not 0 <= getattr(args, "label_smoothing", 0) < 1:
        raise UserError(f"--label-smoothing is {args.label_smoothing}; it must be at least 0 and below 1.")


def check_lengths(args: argparse.Namespace, data: DataManifest, family: Family) -> None:
    """fairseq would skip training sentences that are too long, and fail on such validation sentences."""
    batch_options = [(args.train_subset, "max_tokens")]
    if not args.skip_invalid_size_inputs_valid_test:
        batch_options += [(split, "max_tokens_valid") for split in args.valid_subset.split(",")]
    options = vars(model_config(args.arch)) | vars(args)
    for split, batch_option in batch_options:
        if split not in data.splits:
            raise unknown_choice("split", split, data.splits)
        longest_by_side = [length + 1 for length in data.splits[split].longest]  # with the end-of-sentence
        needs = {"length_limit": max(longest_by_side), batch_option: max(longest_by_side)}
        needs.update(zip(family.length_options, longest_by_side, strict=False))
        for option, need in needs.items():
            limit = options.get(option)
            if limit is not None and need > int(limit):
                raise _too_long(split, need, option, int(limit))


def _too_long(split: str, length: int, option: str, limit: int) -> UserError:
    hint = f" {LINEAR_TIME_HINT}" if option == "length_limit" else ""
    otherwise = f"with --max-length {max(limit - 1, 1)}" if split == "train" else "without that sentence"
    return UserError(
        f"The '{split}' split has a sentence of {length} tokens, above {flag_name(option)} {limit}. "
        f"Add `-- {flag_name(option)} {length}`, or preprocess {otherwise}.{hint}"
    )


# The flags that a run remembers. A run may come from anyone, and fairseq has flags that import a folder, write to a
# path or `eval` their value. So one counts only if it is known to be a plain setting. Others are typed at each start.


def _refusal(run: Path, name: str, values: list[str], remedy: str) -> UserError:
    flag = shlex.join([name, *values])
    return UserError(f"{run} remembers the flag {flag:.200}, which is not taken from a stored folder. {remedy}")


def _type_it_again(run: Path, name: str, values: list[str]) -> UserError:
    return _refusal(run, name, values, "If it is your own, give it again after `--`.")


def check_before_parsing(run: Path, remembered: Flags) -> None:
    """Refuse what would be unsafe even to show to fairseq's parser, which imports a --user-dir."""
    for name, values in remembered.items():
        if not _FLAG.fullmatch(name) or name in RESERVED_FLAGS or any(map(_NOT_A_VALUE.match, values)):
            raise _refusal(run, name, values, "casctl never stores that; remove it from the run's manifest.json.")
        if name in _OUTWARD or (name in _FORMS and not re.fullmatch(_FORMS[name], " ".join(values))):
            raise _type_it_again(run, name, values)


def check_free_text(
    run: Path, remembered: Flags, actions: Mapping[str, argparse.Action], model_options: Container[str]
) -> None:
    """Refuse the flags whose value could be a path or code. `actions` are those of fairseq's parser, by flag."""
    for name, values in flags.without(remembered, _FORMS).items():
        action = actions.get(name)  # parsing refuses an unknown flag
        is_plain = action is None or action.nargs == 0 or action.choices or action.type in (int, float)
        if not is_plain and name not in model_options:
            raise _type_it_again(run, name, values)
