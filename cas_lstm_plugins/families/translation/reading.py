"""The text of a translation corpus's splits, each of which is two files or one file of pairs, and its languages."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.storage import data_writing
from cas_lstm_plugins.text.files.pairs import PairColumns, PairFile
from cas_lstm_plugins.text.files.segments import TextLayout, read_pairs

logger = logging.getLogger(__name__)

SplitFiles = tuple[Path, Path] | Path  # a file for each side, or one file of pairs
_Codes = tuple[str | None, str | None]
_NO_LANGUAGES = ("src", "tgt")
_TABLE_ADVICE = "Give one file of pairs as --train-pairs, --valid-pairs or --test-pairs"


def _language_in_name(path: Path) -> str | None:
    ending = re.search(r"\.([a-z]{2,3})(\.(txt|sgm|xml))?(\.(gz|xz|bz2))?$", path.name)
    formats = ("txt", "sgm", "xml", "gz", "xz", "tsv", "csv", "tok", "raw", "dev", "val")
    return ending[1] if ending and ending[1] not in formats else None


def _languages_in_names(files: SplitFiles) -> _Codes:
    if isinstance(files, Path):
        return None, None
    return _language_in_name(files[0]), _language_in_name(files[1])


def _choose_languages(given: _Codes, found: _Codes) -> list[str]:
    if None in found or found[0] == found[1]:
        found = _NO_LANGUAGES
    languages = [str(code or fallback) for code, fallback in zip(given, found, strict=True)]
    for code in languages:
        if not re.fullmatch(r"[A-Za-z]\w*", code, re.ASCII):
            raise UserError(f"fairseq cannot use the language code '{code}'. Use letters, digits and _, as in pt_BR.")
    if languages[0].lower() == languages[1].lower():
        raise UserError(f"Both languages are '{languages[0]}'. Give two codes with --source-lang and --target-lang.")
    return languages


class ParallelCorpus:
    """The files of every split, checked, and opened far enough to know the languages.

    Args:
        splits: The files by the split's name, "train" among them.
        wanted: The languages and columns that the user gave. The columns are for the files of pairs, or if there are
            none, for the two files of each split.
        encoding: Of the files that have no byte-order mark.
        plain: Whether every line of a side's file is text, whatever the file looks like.

    Attributes:
        languages: The source's code and the target's: as given, else from the training file's columns or the files'
            endings, else "src" and "tgt".
    """

    def __init__(self, splits: Mapping[str, SplitFiles], wanted: PairColumns, encoding: str, plain: bool) -> None:
        self.splits = splits
        self._encoding = encoding
        data_writing.check_splits({name: self.sides(name) for name in splits})
        self._check_order(wanted.languages)
        pair_paths = {name: files for name, files in splits.items() if isinstance(files, Path)}
        source_column, target_column = (None, None) if pair_paths else wanted.columns
        self._layout = TextLayout(source_column, plain, reference_column=target_column, advice=_TABLE_ADVICE)

        self._pair_files = {}
        found = _languages_in_names(splits["train"])
        if "train" in pair_paths:
            self._pair_files["train"] = PairFile(pair_paths.pop("train"), wanted, encoding)
            found = self._pair_files["train"].languages
        self.languages = _choose_languages(wanted.languages, found)

        # The other files may have their columns in another order.
        source, target = (None if code in _NO_LANGUAGES else code for code in self.languages)
        like_training = PairColumns(languages=(source, target), columns=wanted.columns)
        for name, path in pair_paths.items():
            self._pair_files[name] = PairFile(path, like_training, encoding)
        for name in splits:
            if name not in self._pair_files:
                self._check_for_copying(name)

    def sides(self, split: str) -> tuple[Path, Path]:
        """The file that has a split's sources, and the one that has its targets. They may be the same."""
        files = self.splits[split]
        return (files, files) if isinstance(files, Path) else files

    def describe(self, split: str) -> str:
        """A split's file or files, for messages."""
        return " and ".join(map(str, dict.fromkeys(self.sides(split))))

    def read(self, split: str, titles: bool, note_no_breaks: bool, keep_entities: bool = False) -> Iterator[Pair]:
        """A split's pairs, once. The targets stay as they were typed, since BLEU may take them as references."""
        if split in self._pair_files:
            return self._pair_files[split].read(compose=False, note_no_breaks=note_no_breaks)
        source, target = self.sides(split)
        return read_pairs(
            source,
            target,
            self._encoding,
            titles=titles,
            note_no_breaks=note_no_breaks,
            layout=dataclasses.replace(self._layout, keep_entities=keep_entities),
            compose=False,
        )

    def _check_for_copying(self, split: str) -> None:
        """One file as both sides is refused if it is a table, and otherwise draws a warning."""
        source, target = self.sides(split)
        if source == target and self._layout.column == self._layout.reference_column:
            next(self.read(split, titles=False, note_no_breaks=False))
            logger.warning("Both sides of '%s' are %s, so its task is to copy.", split, source)

    def _check_order(self, given: _Codes) -> None:
        source, target = _languages_in_names(self.splits["train"])
        if not source or not target or source == target:
            return
        if given == (target, source):
            raise UserError(f"The training files end in {source} and {target}, in that order. Put the source first.")
        for name, files in self.splits.items():
            if _languages_in_names(files) == (target, source):
                raise UserError(
                    f"The {name} files are in the opposite order to the training files. Put the source first."
                )
