"""Showing what preprocessing made."""

from pathlib import Path

from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.storage.manifest import DataManifest, SplitStats
from casctl.display import terminal


def _row(name: str, split: SplitStats) -> list[str]:
    by_side = [" / ".join(f"{count:,}" for count in counts) for counts in (split.tokens, split.longest, split.unknown)]
    return [name, f"{split.read:,}", f"{split.kept:,}", *by_side]


def print_data_summary(manifest: DataManifest, out: Path, as_json: bool) -> None:
    family = family_of(manifest)
    family.warn_of_unknown_text(manifest)
    if as_json:
        terminal.print_json(manifest.to_json())
        return
    header = ["Split", f"{family.row_name.title()}s read", "Kept", f"{manifest.unit.title()}s", "Longest", "Unknown"]
    terminal.print_table(header, [_row(name, split) for name, split in manifest.splits.items()])
    reasons = family.drop_reasons(manifest)
    for name, split in manifest.splits.items():
        for reason, dropped in split.dropped.items():
            lines = ", ".join(map(str, dropped["first_lines"]))
            if dropped["lines"] > len(dropped["first_lines"]):
                lines += ", ..."
            print(f"Dropped from {name}, {reasons[reason]}: {dropped['lines']:,} (line {lines})")
    if copies := manifest.splits["train"].copies:
        print(f"Copies within train, which are kept: {copies:,}.")
    if manifest.overlap:
        counts = (f"{name} {overlap.in_training:,} of {overlap.rows:,}" for name, overlap in manifest.overlap.items())
        print(f"Also in the training text: {', '.join(counts)}.")
    for note in family.data_notes(manifest):
        print(note)
    print(f"Wrote {out}: {family.data_contents(manifest)}.")
