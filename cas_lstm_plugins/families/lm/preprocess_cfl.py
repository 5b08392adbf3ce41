"""Samples of a context-free task to a data folder."""

import difflib
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cas_lstm_plugins.corpora.grammars.files import read_grammar_file
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS, Grammar
from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.families.lm.info import CUSTOM, TASK, GrammarInfo, LMInfo
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.vocabularies.symbols import Symbols

PAPER_LENGTHS = (40, 80)
PAPER_TEST_LENGTHS = (40, 100)
_MOST_STRINGS = 2_000_000  # in a split
_SAME_LENGTH = 10  # strings in a row, which the paper then trains on as one batch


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
    from cas_lstm_plugins.families.lm import cfl_lengths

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
        lengths = options.lengths or cfl_lengths.usual_span(language, PAPER_LENGTHS)
        test_lengths = options.test_lengths or cfl_lengths.longer_span(language, lengths)
    options = replace(options, lengths=lengths, test_lengths=test_lengths)

    spans = {"train": list(lengths), "valid": list(lengths), "test": list(test_lengths)}
    possible = dict.fromkeys(("train", "valid"), cfl_lengths.lengths_in(language, lengths, "--lengths"))
    possible["test"] = cfl_lengths.lengths_in(language, test_lengths, "--test-lengths")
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
