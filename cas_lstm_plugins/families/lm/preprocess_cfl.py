"""Samples of a context-free task to a data folder."""

import difflib
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cas_lstm_plugins.corpora.grammars.files import read_grammar_file
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS, MAX_LENGTH, Grammar
from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.families.lm.info import CUSTOM, TASK, GrammarInfo, LMInfo
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.vocabularies.symbols import Symbols

if TYPE_CHECKING:
    from cas_lstm_plugins.corpora.grammars.cfl import Language

PAPER_LENGTHS = (40, 80)
PAPER_TEST_LENGTHS = (40, 100)
_MOST_STRINGS = 2_000_000  # in a split
_SAME_LENGTH = 10  # strings in a row, which the paper then trains on as one batch
Span = tuple[int, int]  # the shortest and the longest length

_COVERED = 0.99  # of a grammar's own strings, by the lengths that are chosen for it
_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class CFLOptions:
    train_size: int = 10_000
    valid_size: int = 1000
    test_size: int = 100  # of each length
    lengths: tuple[int, int] | None = None  # by default these two suit the grammar
    test_lengths: tuple[int, int] | None = None
    seed: int = 1
    encoding: str = "utf-8"  # of a grammar file

    def __post_init__(self) -> None:
        check_count("--train-size", self.train_size, _MOST_STRINGS)
        check_count("--valid-size", self.valid_size, _MOST_STRINGS)


def _lengths_to_sample(
    split: str, possible: Sequence[int], options: CFLOptions, generator: random.Random
) -> Iterator[int]:
    if split == "test":
        for length in possible:
            yield from [length] * options.test_size
        return
    for number in range(options.train_size if split == "train" else options.valid_size):
        if number % _SAME_LENGTH == 0:
            length = generator.choice(possible)
        yield length


def _read_grammar(path: Path, encoding: str) -> Grammar:
    if not path.exists() and path != STDIN:
        nearest = difflib.get_close_matches(str(path), GRAMMARS, n=1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise UserError(f"{path} does not exist.{hint} Give a grammar file, or one of: {', '.join(GRAMMARS)}.")
    return read_grammar_file(path, encoding)


def preprocess_cfl(
    task: str, out: Path, options: CFLOptions = CFLOptions(), announce: Announce = lambda stage: None
) -> DataManifest:
    """Make the data folder `out` from samples of a built-in task, or of the grammar in the file of that name.

    The test set does not depend on the seed.
    """
    from cas_lstm_plugins.corpora.grammars.cfl import Language, find_language

    if task in GRAMMARS:
        name = task
        rules = None
        language = find_language(task)
        lengths = options.lengths or PAPER_LENGTHS
        test_lengths = options.test_lengths or PAPER_TEST_LENGTHS
    else:
        announce("Reading the grammar")
        grammar = _read_grammar(Path(task).expanduser(), options.encoding)
        name = CUSTOM
        rules = grammar.lines()
        language = Language(grammar)
        lengths = options.lengths or usual_span(language, PAPER_LENGTHS)
        test_lengths = options.test_lengths or longer_span(language, lengths)
    options = replace(options, lengths=lengths, test_lengths=test_lengths)

    spans = {"train": list(lengths), "valid": list(lengths), "test": list(test_lengths)}
    possible = dict.fromkeys(("train", "valid"), lengths_in(language, lengths, "--lengths"))
    possible["test"] = lengths_in(language, test_lengths, "--test-lengths")
    check_count("--test-size", options.test_size, _MOST_STRINGS // len(possible["test"]))
    strings: dict[str, list[str]] = {}
    with atomic_dir(out) as folder:
        for split in spans:
            announce(f"Sampling {split}")
            generator = random.Random(f"{name} {split} {'' if split == 'test' else options.seed}")
            drawn = _lengths_to_sample(split, possible[split], options, generator)
            strings[split] = [language.sample(length, generator) for length in drawn]
            if split != "train":
                data_writing.keep_lines(strings[split], data_folder.text_path(folder, split))
        writer = data_writing.DataWriter(folder, Symbols.of_tokens(language.alphabet, language.unit))
        writer.write_lines(strings)
        info = LMInfo(cfl=GrammarInfo(grammar=name, lengths=spans, rules=rules))
        return writer.finish(task=TASK, unit=language.unit, info=info, settings=asdict(options))


# The lengths at which a grammar's strings are drawn


def _all_lengths(language: "Language") -> list[int]:
    lengths = language.lengths(1, MAX_LENGTH)
    if not lengths:
        raise UserError(f"The grammar has no string of 1 to {MAX_LENGTH} symbols. Give it shorter ones.")
    return lengths


def lengths_in(language: "Language", span: Span, flag: str) -> list[int]:
    """The lengths in a span at which there are strings. If there are none, the error says which would do."""
    shortest, longest = span
    if shortest >= 1 and (lengths := language.lengths(shortest, longest)):
        return lengths
    lengths = _all_lengths(language)
    listed = list(map(str, lengths))
    if len(listed) > _LISTED:
        listed[_LISTED - 2 : -1] = ["..."]
    raise UserError(
        f"{flag} {shortest} {longest} will not do. Give the shortest and the longest, from 1 up, with at least one of "
        f"the grammar's lengths between them: {', '.join(listed)}."
    )


def _next_length(language: "Language", length: int) -> int | None:
    """The first length above this one at which there are strings."""
    return next((longer for longer in range(length + 1, MAX_LENGTH + 1) if language.lengths(longer, longer)), None)


def usual_span(language: "Language", paper: Span) -> Span:
    """The lengths to train on if the user names none.

    A formal language with long strings gets the paper's. Sentences of that length would be freaks, so other grammars
    get all their lengths if those are few, and otherwise the lengths that nearly all their strings have.
    """
    limit = paper[1]
    lengths = language.lengths(1, limit) or _all_lengths(language)[:1]
    if _next_length(language, lengths[-1]) is None:
        return lengths[0], lengths[-1]
    if language.unit == "char" and language.lengths(*paper):
        return paper
    log_weights = np.array([language.length_log_weight(length) for length in lengths])
    running_weights = np.exp(log_weights - log_weights.max()).cumsum()
    return lengths[0], lengths[np.searchsorted(running_weights, _COVERED * running_weights[-1])]


def longer_span(language: "Language", span: Span) -> Span:
    """The lengths to test on: as in the paper, a quarter further than training, and at least one length further."""
    shortest, longest = span
    lengths_in(language, span, "--lengths")
    following = _next_length(language, longest)
    if following is None:
        return span
    return shortest, min(max(following, longest + longest // 4), MAX_LENGTH)
