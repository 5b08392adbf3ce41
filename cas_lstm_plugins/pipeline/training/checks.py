"""What can be known to be wrong before the first update."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from cas_lstm_plugins.architectures import find_architecture
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.corpora.manifest import Manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline.run_folder import Saved
from cas_lstm_plugins.pipeline.training.flags import Flags, model_config

_RESERVED = {
    ("--arch", "-a"): "Give --arch before the `--`.",
    ("--save-dir",): "Use --out.",
    ("--finetune-from-model", "--restore-file", "--continue-once", "--init-weights"): "Use --init-from.",
    ("--source-lang", "-s", "--target-lang", "-t"): "The data folder sets the direction; preprocess it the other way.",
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
_MAY_CHANGE = re.compile(r"^_name$|dropout|^length_limit$")
_POSITIVE = ("lr", "update_freq", "batch_size", "log_interval", "save_interval", "validate_interval")


def check_flags(flags: Flags) -> None:
    for names, remedy in _RESERVED.items():
        for name in flags.keys() & names:
            raise UserError(f"{name} cannot be passed on to fairseq. {remedy}")


def check_paths(data: Path, words: Sequence[str]) -> None:
    for word in words:
        if "${" in word:
            raise UserError(f"fairseq would take the '${{' in {word} for a variable. Use a name without it.")
    if data.absolute().as_posix().count(":") > bool(data.absolute().drive):
        raise UserError(f"fairseq would split {data.absolute()} at the colon. Move the data to a path without one.")


def check_settings(args: argparse.Namespace) -> None:
    import torch

    from cas_lstm_plugins.criterions.penalty import check_penalty
    from cas_lstm_plugins.ops.backends import choose_backend
    from cas_lstm_plugins.optim.plateau import check_schedule

    on_gpu = torch.cuda.is_available() and not args.cpu
    choose_backend("auto", torch.device("cuda" if on_gpu else "cpu"))
    if args.fp16 and not on_gpu:
        raise UserError(
            "fp16 and its loss scaling need a GPU, and this run is on the CPU. Use --precision bf16 or fp32."
        )
    if args.bf16 and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"The {torch.cuda.get_device_name()} has no bf16 arithmetic. Use --precision fp16 or fp32.")
    metrics = ["loss", "ppl", *(["nll_loss"] if args.sentence_avg or hasattr(args, "label_smoothing") else [])]
    metrics += ["bleu"] if getattr(args, "eval_bleu", False) else []
    metrics = ["loss", "accuracy"] if args.task == "cas_classification" else metrics
    if args.best_checkpoint_metric not in metrics:
        raise UserError(f"Validation reports no '{args.best_checkpoint_metric}'. Use --select-by.")
    if (args.best_checkpoint_metric in ("bleu", "accuracy")) != args.maximize_best_checkpoint_metric:
        raise UserError("These flags would keep the worst checkpoint as the best. Use --select-by.")
    for option in (*_POSITIVE, *(["warmup_updates"] if args.lr_scheduler == "inverse_sqrt" else [])):
        given = getattr(args, option)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and not value > 0:
                raise UserError(f"{flag_name(option)} is {value}; it must be above 0.")
    if args.lr_scheduler == "cas_plateau":
        check_schedule(args)
    if hasattr(args, "l2_penalty"):
        check_penalty(args)
    if not 0 <= getattr(args, "label_smoothing", 0) < 1:
        raise UserError(f"--label-smoothing is {args.label_smoothing}; it must be at least 0 and below 1.")


def check_lengths(args: argparse.Namespace, data: Manifest) -> None:
    """fairseq would skip training sentences that are too long, and fail on such validation sentences."""
    limits = [(args.train_subset, "max_tokens")]
    if not args.skip_invalid_size_inputs_valid_test:
        limits += [(split, "max_tokens_valid") for split in args.valid_subset.split(",")]
    options = vars(model_config(args.arch)) | vars(args)
    for split, batch_limit in limits:
        if split not in data["splits"]:
            raise unknown_choice("split", split, data["splits"])
        longest = [length + 1 for length in data["splits"][split]["longest"]]
        needs = {"length_limit": max(longest), batch_limit: max(longest)}
        if data["task"] == "translation":
            needs |= {"max_source_positions": longest[0], "max_target_positions": longest[1]}
        for option, need in needs.items():
            if (limit := options.get(option)) is not None and need > limit:
                cost = " (a stack's time is cubic in length)" if option == "length_limit" else ""
                other = f"with --max-length {max(limit - 1, 1)}" if split == "train" else "without that sentence"
                raise UserError(
                    f"The '{split}' split has a sentence of {need} tokens, above {flag_name(option)} {limit}. "
                    f"Add `-- {flag_name(option)} {need}`{cost}, or preprocess {other}."
                )


def _own(args: argparse.Namespace, component: str) -> str:
    """The architecture's task or criterion, where casctl works with no other."""
    own, given = find_architecture(args.arch).preset[component], getattr(args, component)
    if given != own:
        raise UserError(f"casctl trains {args.arch} with the {component} {own}. Leave out --{component} {given}.")
    return given


def check_own_task(args: argparse.Namespace) -> None:
    _own(args, "task")


def check_classifier(args: argparse.Namespace, data: Manifest) -> None:
    from cas_lstm_plugins.tasks.classification import check_classification

    for component in ("task", "criterion"):
        _own(args, component)
    if args.max_tokens:
        raise UserError("A classifier's batches and schedule go by rows. Give --batch-size in place of --max-tokens.")
    check_classification(args, data, getattr(args, "embed_dim", model_config(args.arch).embed_dim))


def check_language_model(args: argparse.Namespace, data: Manifest) -> None:
    from cas_lstm_plugins.tasks import averaging, sentence_lm, stream_lm

    own = _own(args, "task")
    sentence_lm.check_criterion(args)
    (sentence_lm.check_task if own == "cas_sentence_lm" else averaging.check_averaging)(args)
    if own == "cas_stream_lm":
        stream_lm.check_streams(args)
        stream_lm.check_batch(args.max_tokens)
    if args.sentence_avg and args.criterion == "cas_sequence_loss":
        raise UserError("This loss is already a mean over sequences. Leave out --sentence-avg.")
    for split in (args.train_subset, *args.valid_subset.split(",")):
        if getattr(args, "closed_vocabulary", False) and any(data["splits"].get(split, {}).get("unknown", ())):
            raise UserError(
                f"The '{split}' split has unknown tokens, and the model's vocabulary is closed. Remove them."
            )


def check_resumable(args: argparse.Namespace, saved: Saved) -> None:
    """Rates, batch sizes, limits and patience may change on resume. What defines the run may not."""
    config = saved.config
    if any(config["common"][name] != getattr(args, name) for name in ("bf16", "fp16")):
        before = next((name for name in ("bf16", "fp16") if config["common"][name]), "fp32")
        raise UserError(f"{saved.path.parent} was trained with --precision {before}. Keep that, or use --init-from.")
    fixed = {name: value for name, value in config["model"].items() if not _MAY_CHANGE.search(name)}
    fixed["seed"] = config["common"]["seed"]
    fixed |= {part: config[part]["_name"] for part in ("optimizer", "criterion", "lr_scheduler")}
    fixed["best_checkpoint_metric"] = config["checkpoint"]["best_checkpoint_metric"]
    defaults = vars(model_config(args.arch, vars(args)))
    for name, before in fixed.items():
        if (now := getattr(args, name, defaults.get(name))) != before:
            raise UserError(
                f"{saved.path.parent} was trained with {flag_name(name)} {before}, and cannot resume with {now}. "
                "Keep that setting, or choose another --out."
            )
