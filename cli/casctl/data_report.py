"""Showing what preprocessing made."""

from pathlib import Path
from typing import Any

from casctl import terminal

_REASONS = {
    "empty": "blank on a side",
    "no_text": "no text",
    "no_label": "no label",
    "neutral": "neutral",
    "too_long": "over --max-length",
    "ratio": "over --max-ratio",
}
_PROTOCOL_REASONS = _REASONS | {"too_long": "too long", "ratio": "lengths too unequal", "not_sampled": "not sampled"}


def _print_labels(manifest: dict[str, Any]) -> None:
    if columns := manifest["columns"]:
        print(f"Text from {' and '.join(map(repr, columns[:-1]))}, labels from {columns[-1]!r}.")
    counts = zip(manifest["labels"], manifest["splits"]["train"]["labels"], strict=True)
    print(f"Labels in train: {', '.join(f'{label} {count:,}' for label, count in counts)}.")
    if vectors := manifest["vectors"]:
        shares = ", ".join(f"{name} {share:.1f}%" for name, share in vectors["percent_of_tokens"].items())
        words = f"{vectors['words']:,} of {vectors['of_words']:,} words"
        print(f"Vectors of width {vectors['width']} for {words}, which cover these shares of tokens: {shares}.")


def print_summary(manifest: dict[str, Any], out: Path, as_json: bool) -> None:
    if as_json:
        terminal.print_json(manifest)
        return
    splits, languages = manifest["splits"], manifest.get("languages")
    each_side = ("tokens", "longest", "unknown")
    unit = f"{manifest.get('unit', 'subword').title()}s"
    terminal.print_table(
        [
            "Split",
            "Pairs read" if languages else "Rows read" if "labels" in manifest else "Lines read",
            "Kept",
            unit,
            "Longest",
            "Unknown",
        ],
        [
            [name, f"{split['read']:,}", f"{split['kept']:,}"]
            + [" / ".join(f"{count:,}" for count in split[key]) for key in each_side]
            for name, split in splits.items()
        ],
    )
    reasons = _PROTOCOL_REASONS if languages and manifest["settings"]["protocol"] else _REASONS
    for name, split in splits.items():
        for reason, dropped in split["dropped"].items():
            more = ", ..." if dropped["lines"] > len(dropped["first_lines"]) else ""
            lines = ", ".join(map(str, dropped["first_lines"])) + more
            print(f"Dropped from {name}, {reasons[reason]}: {dropped['lines']:,} (line {lines})")
    if "labels" in manifest:
        _print_labels(manifest)
    direction = f"{' to '.join(languages)}, " if languages else ""
    print(f"Wrote {out}: {direction}a vocabulary of {manifest['vocab_size']:,}.")
