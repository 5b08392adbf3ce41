"""Showing what preprocessing made."""

from pathlib import Path

from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.storage.manifest import DataManifest, SplitStats
from casctl.display import terminal


def _row(name: str, split: SplitStats) -> list[str]:
    by_side = [" / ".join(f"{count:,}" for count in counts) for counts in (split.tokens, split.longest, split.unknown)]
    return [name, f"{split.read:,}", f"{split.kept:,}", *by_side]


def _parts(manifest: DataManifest, split: str) -> dict[str, SplitStats]:
    """The counts of a split's corpora by their names in the summary, or of the split if it has just one."""
    corpora = (manifest.corpora or {}).get(split, [])
    if len(corpora) < 2:
        return {split: manifest.splits[split]}
    return {f"{split} {number}": corpus.counts for number, corpus in enumerate(corpora, 1)}


def _print_corpora(manifest: DataManifest) -> None:
    for split, corpora in (manifest.corpora or {}).items():
        epoch = sum(corpus.weight * corpus.counts.kept for corpus in corpora)
        for name, corpus in zip(_parts(manifest, split), corpora, strict=True):
            tag = f"tag {corpus.tag}" if corpus.tag else "no tag"
            share = f", weight {corpus.weight}, {corpus.weight * corpus.counts.kept / epoch:.0%} of an epoch's pairs"
            print(f"{name}: {corpus.files}, {tag}{share if split == 'train' else ''}.")


def print_data_summary(manifest: DataManifest, out: Path, as_json: bool) -> None:
    family = family_of(manifest)
    if as_json:
        terminal.print_json(manifest.to_json())
        return
    header = ["Split", f"{family.row_name.title()}s read", "Kept", f"{manifest.unit.title()}s", "Longest", "Unknown"]
    by_split = [{name: total} | _parts(manifest, name) for name, total in manifest.splits.items()]
    terminal.print_table(header, [_row(name, counts) for rows in by_split for name, counts in rows.items()])
    _print_corpora(manifest)
    reasons = family.drop_reasons(manifest)
    for name, split in (part for own in manifest.splits for part in _parts(manifest, own).items()):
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
