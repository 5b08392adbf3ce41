"""Raw text to a data folder for language models."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families.lm.info import TASK, LMInfo
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.text import copies
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.scripts import ScriptCounts, has_attached_punctuation, script_sample
from cas_lstm_plugins.text.sentences.casing import fold_case
from cas_lstm_plugins.text.vocabularies import subwords
from cas_lstm_plugins.text.vocabularies.subwords import Subwords
from cas_lstm_plugins.text.vocabularies.symbols import WORD_CLASSES, ClassedWords, Symbols
from cas_lstm_plugins.text.vocabularies.units import UNITS, Vocabulary, WordForm, read_lm_lines
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_of_unwritable

_FOR_SUBWORDS = ("subword_algorithm", "subword_sample")
_SAMPLE_PART = 1000  # characters; SentencePiece learns nothing from a line of many more


@dataclass(frozen=True, kw_only=True)
class LMOptions:
    unit: str | None = None  # that of a reused vocabulary; else one that suits the training text
    vocab_size: int | None = None
    min_count: int = 1
    subword_algorithm: str = "bpe"
    subword_sample: int = 1_000_000  # lines
    max_length: int | None = None  # tokens
    encoding: str = "utf-8"
    seed: int = 1
    protocol: str | None = None
    valid_size: float | None = None  # lines, or a share, to take from the training text
    test_size: float | None = None
    hold_out: str = "end"  # where they are taken from
    text_column: str | None = None
    lines: bool = False  # whether every line is text, even in what looks like a table
    lowercase: bool = False
    split_punctuation: bool = False

    def word_form(self) -> WordForm:
        return WordForm(lowercase=self.lowercase, split_punctuation=self.split_punctuation)


def _kept_text(path: Path, unit: str, form: WordForm) -> Iterator[str]:
    return (form.prepare(line, unit) for line in data_folder.stored_lines(path))


def _reused_vocabulary(source: Path, unit: str | None) -> tuple[str, Vocabulary, WordForm]:
    manifest, vocabulary = data_folder.reused_vocabulary(source)
    if unit not in (None, manifest.unit):
        raise UserError(f"{source} has a {manifest.unit} vocabulary. Leave out --unit {unit}.")
    form = WordForm.from_name(manifest.text_form) if manifest.task == TASK else WordForm()
    return manifest.unit, vocabulary, form


def _learn(lines: Iterable[str], unit: str, options: LMOptions) -> Vocabulary:
    if options.protocol:
        return ClassedWords.of(lines)
    if unit != "subword":
        symbols = Symbols.learn(lines, unit, options.vocab_size, options.min_count)
        if len(symbols.pieces) == subwords.SPECIALS:
            raise UserError(f"No {unit} of the training text occurs {options.min_count} times. Lower --min-count.")
        return symbols
    parts = (line[start : start + _SAMPLE_PART] for line in lines for start in range(0, len(line), _SAMPLE_PART))
    sample, characters = subwords.sample_lines(parts, options.subword_sample, options.seed)
    return Subwords.train(sample, characters, options.vocab_size, options.subword_algorithm)


def _unit_by_options(options: LMOptions) -> str | None:
    """The unit that was asked for, or that options which serve only one imply."""
    if options.unit:
        return options.unit
    if any(getattr(options, name) != getattr(LMOptions, name) for name in _FOR_SUBWORDS) and not options.protocol:
        return "subword"
    return "word" if options.protocol else None


def _unit_for(lines: Iterable[str], options: LMOptions) -> str:
    """Subwords for raw prose, where "dog", "dog," and "dog." would be three words and many others unknown."""
    sample = script_sample(lines)
    if ScriptCounts.of(sample).lacks_spaces:
        return "char"
    asks_for_words = options.split_punctuation or options.min_count > 1
    return "subword" if has_attached_punctuation(sample) and not asks_for_words else "word"


def _check(options: LMOptions, unit: str) -> None:
    if unit not in UNITS:
        raise unknown_choice("unit", unit, UNITS)
    subwords.check_algorithm(options.subword_algorithm)
    if options.protocol not in (None, protocols.DYER):
        raise unknown_choice("protocol", str(options.protocol), [protocols.DYER])
    if options.protocol and (unit != "word" or options.vocab_size or options.min_count > 1):
        raise UserError("--protocol fixes a vocabulary of words. Leave out --unit, --vocab-size and --min-count.")
    if options.protocol and options.text_column:
        raise UserError("--protocol reads parse trees, which have no columns. Leave out --text-column.")
    if unit == "byte" and options.vocab_size:
        raise UserError("--unit byte takes every byte as it is. Leave out --vocab-size.")
    if unit != "subword" and any(getattr(options, name) != getattr(LMOptions, name) for name in _FOR_SUBWORDS):
        raise UserError("--subword-algorithm and --subword-sample need --unit subword. Add that, or leave them out.")
    if unit in ("byte", "subword") and options.min_count > 1:
        raise UserError("--min-count is for words and characters. Leave it out.")


def _read(path: Path, split: str, unit: str, options: LMOptions) -> Iterable[str]:
    if options.protocol:
        return protocols.dyer_lines(path, split, options.encoding)
    return read_lm_lines(path, unit, options.encoding, layout=TextLayout(options.text_column, options.lines))


def preprocess_lm(
    splits: Mapping[str, Path],
    out: Path,
    options: LMOptions = LMOptions(),
    vocab_from: Path | None = None,
    announce: Announce = lambda stage: None,
) -> DataManifest:
    """Make the data folder `out` from a file for each split. Blank lines are kept, as an end-of-sentence alone."""
    data_writing.check_splits({name: [path] for name, path in splits.items()})
    unit = _unit_by_options(options) or "word"  # text is read alike for all the units that it can suggest
    vocabulary = None
    form = options.word_form()
    if vocab_from:
        unit, vocabulary, reused_form = _reused_vocabulary(vocab_from, options.unit)
        form |= reused_form
    _check(options, unit)
    if form.name and (options.protocol or isinstance(vocabulary, ClassedWords)):
        raise UserError("--protocol keeps the words of its trees. Leave out --lowercase and --split-punctuation.")
    if "valid" not in splits and options.valid_size is None:
        raise UserError("Training needs validation text. Give --valid FILE, or split some off with --valid-size.")

    with atomic_dir(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        announce("Reading")
        lines = {name: _read(path, name, unit, options) for name, path in splits.items()}
        lines = copies.hold_out(
            lines,
            texts=lambda line: [line],
            valid_size=options.valid_size,
            test_size=options.test_size,
            method=options.hold_out,
            seed=options.seed,
            running_text=True,
        )
        kept = {name: data_folder.text_path(folder, name) for name in lines}
        kept["train"] = Path(scratch, "train")  # a pipe cannot be read twice
        held_out = [name for name in lines if name != "train"]
        for name in (*held_out, "train"):
            if not data_writing.keep_lines(lines[name], kept[name]):
                source = splits.get(name, f"What was split off {splits['train']}")
                raise UserError(f"{source} is empty or has only blank lines. Check the file.")

        announce("Learning the vocabulary")
        if not (vocab_from or _unit_by_options(options)):
            unit = _unit_for(data_folder.stored_lines(kept["train"]), options)
        if form.lowercase and not vocab_from:
            training_lines = _kept_text(kept["train"], unit, WordForm())
            form = replace(form, fold_case=any(fold_case(line) != line.lower() for line in training_lines))
        vocabulary = vocabulary or _learn(_kept_text(kept["train"], unit, form), unit, options)
        if isinstance(vocabulary, Subwords):
            warn_of_unwritable(vocabulary, "the training text", _kept_text(kept["train"], unit, form))

        announce("Encoding")
        writer = data_writing.DataWriter(folder, vocabulary)
        prepared = {name: _kept_text(path, unit, form) for name, path in kept.items()}
        writer.write_lines(prepared, options.max_length)
        return writer.finish(
            task=TASK,
            unit=unit,
            info=LMInfo(cfl=None),
            text_form=WORD_CLASSES if isinstance(vocabulary, ClassedWords) else form.name,
            partial=partial_reasons(splits.values()),
            settings=asdict(options) | {"unit": unit, "vocab_from": vocab_from and str(vocab_from)},
        )
