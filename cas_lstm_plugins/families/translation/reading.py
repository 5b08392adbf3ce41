"""The corpora of a translation folder, each of which is two files or one file of pairs, and their languages."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.translation.info import choose_tag
from cas_lstm_plugins.storage import data_writing
from cas_lstm_plugins.text.files.in_memory import Text, pair_files
from cas_lstm_plugins.text.files.pairs import PairColumns, PairFile, misplaced_languages
from cas_lstm_plugins.text.files.reading import STDIN, composed
from cas_lstm_plugins.text.files.segments import EVERY_LINE, TextLayout, read_pairs
from cas_lstm_plugins.text.tables.table import peek

logger = logging.getLogger(__name__)

SplitFiles = tuple[Path, Path] | Path  # a file for each side, or one file of pairs
_Codes = tuple[str | None, str | None]
_NO_LANGUAGES = ("src", "tgt")
_TABLE_ADVICE = "Give one file of pairs as --train-pairs, --valid-pairs or --test-pairs"
_HEAVIEST = 1000
_LONGEST_TAG = 50  # characters


@dataclass(frozen=True)
class Corpus:
    """Parallel text with a tag or a weight, or as one of several.

    Attributes:
        text: `(sources, targets)`, each a path or lines; or a list of pairs; or a table, or a table's path.
        tag: A name with no spaces. It becomes one token before each source, and `translate(..., tag=...)` chooses it.
        weight: How many times an epoch of training goes through this corpus.

    Example:
        >>> train = [Corpus(("real.de", "real.en"), weight=2), Corpus((back_translated, english), tag="bt")]
    """

    text: Text
    tag: str | None = None
    weight: int = 1

    def __post_init__(self) -> None:
        is_name = isinstance(self.tag, str) and re.fullmatch(rf"(?!--)\S{{1,{_LONGEST_TAG}}}", self.tag)
        if self.tag is not None and not (is_name and self.tag.isprintable()):
            raise UserError(f"{self.tag!r} cannot be a tag. Give up to {_LONGEST_TAG} characters, with no space.")
        if self.weight not in range(1, _HEAVIEST + 1):
            raise UserError(
                f"A weight is {self.weight!r}, and must be a whole number from 1 to {_HEAVIEST}. To give a corpus less "
                "weight, give the others more."
            )


Corpora = Text | Corpus | Sequence[Corpus]


def _language_in_name(path: Path) -> str | None:
    ending = re.search(r"\.([a-z]{2,3})(\.(txt|sgm|xml))?(\.(gz|xz|bz2))?$", path.name)
    formats = ("txt", "sgm", "xml", "gz", "xz", "tsv", "csv", "tok", "raw", "dev", "val")
    return ending[1] if ending and ending[1] not in formats else None


def _languages_in_names(files: SplitFiles) -> _Codes:
    if isinstance(files, Path):
        return None, None
    return _language_in_name(files[0]), _language_in_name(files[1])


def _are_two(codes: _Codes) -> bool:
    return None not in codes and codes[0] != codes[1]


def _choose_languages(given: _Codes, found: Sequence[_Codes]) -> list[str]:
    """A side is "src" or "tgt" if the first corpus does not show its language, or another corpus has another."""
    shown = [codes for codes in found if _are_two(codes)]
    by_side = [{codes[side] for codes in shown} if found[0] in shown else set() for side in (0, 1)]
    fallbacks = [own.pop() if len(own) == 1 else none for own, none in zip(by_side, _NO_LANGUAGES, strict=True)]
    languages = [str(code or fallback) for code, fallback in zip(given, fallbacks, strict=True)]
    for code in languages:
        if not re.fullmatch(r"[A-Za-z]\w*", code, re.ASCII):
            raise UserError(f"fairseq cannot use the language code '{code}'. Use letters, digits and _, as in pt_BR.")
    if languages[0].lower() == languages[1].lower():
        raise UserError(f"Both languages are '{languages[0]}'. Give two codes with --source-lang and --target-lang.")
    return languages


@dataclass(kw_only=True)
class CorpusReader:
    """A `Corpus` that has been checked. Its `open` comes before its `read`."""

    files: SplitFiles
    tag: str | None
    weight: int
    encoding: str
    layout: TextLayout = EVERY_LINE
    pair_file: PairFile | None = None
    claimed: _Codes = (None, None)  # the languages that the sides are said to have, if nothing else shows them

    def __str__(self) -> str:
        return " and ".join(map(str, dict.fromkeys(self.sides)))

    @property
    def sides(self) -> tuple[Path, Path]:
        """The file that has the sources, and the one that has the targets. They may be the same."""
        return (self.files, self.files) if isinstance(self.files, Path) else self.files

    @property
    def languages(self) -> _Codes:
        """As the columns' names or the files' endings show them."""
        return self.pair_file.languages if self.pair_file else _languages_in_names(self.files)

    def open(self, split: str, wanted: PairColumns, layout: TextLayout, runs_like_first: bool) -> None:
        """Choose a table's columns. One file as both sides is refused if it is a table, and else draws a warning."""
        self.layout = layout
        if isinstance(self.files, tuple) and self.languages != wanted.languages and runs_like_first:
            self.claimed = wanted.languages
        if isinstance(self.files, Path):
            self.pair_file = PairFile(self.files, wanted, self.encoding)
        elif self.files[0] == self.files[1] and layout.column == layout.reference_column:
            next(self.read(titles=False, note_no_breaks=False))
            logger.warning("Both sides of '%s' are %s, so its task is to copy.", split, self.files[0])

    def read(self, titles: bool, note_no_breaks: bool, keep_entities: bool = False) -> Iterator[Pair]:
        """The pairs, once. The targets stay as they were typed, since BLEU may take them as references."""
        if self.pair_file:
            return self.pair_file.read(compose=False, note_no_breaks=note_no_breaks)
        layout = dataclasses.replace(self.layout, keep_entities=keep_entities)
        pairs = read_pairs(
            *self.sides, self.encoding, titles=titles, note_no_breaks=note_no_breaks, layout=layout, compose=False
        )
        return self._in_order(pairs) if any(self.claimed) else pairs

    def _in_order(self, pairs: Iterator[Pair]) -> Iterator[Pair]:
        """Close languages are mistaken for each other, so it takes both sides to refuse a corpus."""
        sample, pairs = peek(pairs, all)
        misplaced = misplaced_languages([[pair[side] for pair in sample] for side in (0, 1)], self.claimed)
        source, target = (code or "?" for code in self.claimed)
        fault = f"To judge by their words, {self} are in the opposite order to the languages, {source} to {target}."
        if misplaced == 2:
            raise UserError(f"{fault} Put the source first, or correct --source-lang and --target-lang.")
        if misplaced:
            logger.warning("%s Check that the source comes first.", fault)
        yield from pairs


def _readers(split: str, given: Corpora, encoding: str) -> list[CorpusReader]:
    items = (
        list(given) if isinstance(given, list | tuple) and any(isinstance(own, Corpus) for own in given) else [given]
    )
    readers = []
    for number, item in enumerate(items, 1):
        corpus = item if isinstance(item, Corpus) else Corpus(item)
        if corpus.weight != 1 and split != "train":
            raise UserError(f"Only training text has a weight, and '{split}' is not that. Leave out its --weight.")
        files = pair_files(corpus.text, f"{split} {number}" if len(items) > 1 else split)
        tag = corpus.tag and composed(corpus.tag)
        readers.append(CorpusReader(files=files, tag=tag, weight=int(corpus.weight), encoding=encoding))
    return readers


def _check_order(split: str, corpus: CorpusReader, model: CorpusReader, given: _Codes) -> None:
    """Refuse two files whose endings are the reverse of those of `model`, or of the languages that were given."""
    source, target = _languages_in_names(model.files)
    if not source or not target or source == target:
        return
    if corpus is model and given == (target, source):
        raise UserError(f"The training files end in {source} and {target}, in that order. Put the source first.")
    if _languages_in_names(corpus.files) == (target, source):
        both_ways = ", or to train both ways, give each corpus a --tag" if split == "train" else ""
        raise UserError(
            f"The {split} files {corpus} are in the opposite order to {model}. Put the source first{both_ways}."
        )


def open_corpora(
    splits: Mapping[str, Corpora], wanted: PairColumns, encoding: str, plain: bool
) -> tuple[dict[str, list[CorpusReader]], list[str]]:
    """The corpora of every split, checked, and the codes of the source's and the target's language.

    The codes are as given, else from the training text's columns or the files' endings, else "src" and "tgt". An
    evaluation split with no tag gets the one that `translate` would choose.

    Args:
        splits: The text by the split's name, "train" among them.
        wanted: The languages and columns that the user gave. The columns are for the files of pairs, or if there are
            none, for the two files of each corpus.
        encoding: Of the files that have no byte-order mark.
        plain: Whether every line of a side's file is text, whatever the file looks like.
    """
    corpora = {
        name: _readers(name, splits[name], encoding) for name in sorted(splits, key=lambda name: name != "train")
    }
    every = [(name, corpus) for name, own in corpora.items() for corpus in own]
    data_writing.check_splits(
        {name: [path for corpus in own for path in corpus.sides] for name, own in corpora.items()}
    )
    if sum(STDIN in corpus.sides for _, corpus in every) > 1:
        raise UserError("Only one corpus can come from standard input. Name files for the others.")
    has_tables = any(isinstance(corpus.files, Path) for _, corpus in every)
    source_column, target_column = (None, None) if has_tables else wanted.columns
    layout = TextLayout(source_column, plain, reference_column=target_column, advice=_TABLE_ADVICE)

    training = corpora["train"]
    first = training[0]
    for name, corpus in every:
        if name != "train":
            remedy = f"After the files of '{name}', give --tag and one of"
            corpus.tag = choose_tag([own.tag for own in training], corpus.tag, remedy)
        # A corpus runs the same way as the first with its tag. If it is that one, only an untagged corpus binds it.
        alike = next(own for own in training if own.tag == corpus.tag)
        model = first if alike is corpus and not (first.tag and corpus.tag) else alike
        _check_order(name, corpus, model, wanted.languages if model is first else (None, None))
        like = first if model is corpus else model  # another table may have the same columns in another order
        shown = (None, None) if like is corpus or not _are_two(like.languages) else like.languages
        source, target = shown if like is not first else (wanted.languages[n] or shown[n] for n in (0, 1))
        columns = PairColumns((source, target), wanted.columns, other_languages=corpus.tag != first.tag)
        corpus.open(name, columns, layout, runs_like_first=model is first)
    return corpora, _choose_languages(wanted.languages, [corpus.languages for corpus in training])
