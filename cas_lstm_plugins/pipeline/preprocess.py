"""Raw parallel text to a fairseq data folder, in two streaming passes."""

import functools
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from cas_lstm_plugins.corpora import subwords
from cas_lstm_plugins.corpora.manifest import Manifest, read_manifest
from cas_lstm_plugins.corpora.segments import read_pairs
from cas_lstm_plugins.corpora.subwords import Subwords, tidy
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.files import whole_folder
from cas_lstm_plugins.pipeline import data_folder, data_writing

logger = logging.getLogger(__name__)

Pair = tuple[str, str]
_RATIO_FLOOR = 5  # subwords; a shorter side counts as this long, since "Ja." may well take a whole phrase


@dataclass(frozen=True)
class Options:
    vocab_size: int = 8000
    subword_algorithm: str = "bpe"
    subword_sample: int = 1_000_000  # lines
    max_length: int = 250  # subwords
    max_ratio: float = 3.0
    encoding: str = "utf-8"
    seed: int = 1


def _language_of(path: Path) -> str | None:
    ending = re.search(r"\.([a-z]{2,3})(\.(txt|sgm|xml))?(\.(gz|xz|bz2))?$", path.name)
    formats = ("txt", "sgm", "xml", "gz", "xz", "tsv", "csv", "tok", "raw", "dev", "val")
    return ending[1] if ending and ending[1] not in formats else None


def _languages(train: tuple[Path, Path], given: tuple[str | None, str | None]) -> list[str]:
    guessed = [_language_of(path) for path in train]
    if None in guessed or guessed[0] == guessed[1]:
        guessed = ["src", "tgt"]
    languages = [str(code or guess) for code, guess in zip(given, guessed, strict=True)]
    for code in languages:
        if not re.fullmatch(r"[A-Za-z]\w*", code, re.ASCII):
            raise UserError(f"fairseq cannot use the language code '{code}'. Use letters, digits and _, as in pt_BR.")
    if languages[0].lower() == languages[1].lower():
        raise UserError(f"Both languages are '{languages[0]}'. Give two codes with --source-lang and --target-lang.")
    return languages


def _check_splits(splits: Mapping[str, tuple[Path, Path]]) -> None:
    data_writing.check_splits(splits)
    train_codes = [_language_of(path) for path in splits["train"]]
    for name, paths in splits.items():
        if len(set(train_codes) - {None}) == 2 and [_language_of(path) for path in paths] == train_codes[::-1]:
            raise UserError(f"The {name} files are in the opposite order to the training files. Put the source first.")


def _spool(pairs: Iterable[Pair], file: IO[str]) -> Iterator[str]:
    """Write tidy pairs to `file`, as a pipe cannot be read twice. Yields the lines of those with no blank side."""
    for pair in pairs:
        lines = [tidy(side) for side in pair]
        file.write("\t".join(lines) + "\n")
        yield from lines if all(lines) else ()


def _unspool(file: IO[str]) -> Iterator[Pair]:
    file.seek(0)
    for line in file:
        source, _, target = line[:-1].partition("\t")
        yield source, target


def _fault(lengths: list[int], options: Options) -> str | None:
    if min(lengths) == 0:
        return "empty"
    if max(lengths) > options.max_length:
        return "too_long"
    if options.max_ratio and max(lengths) > options.max_ratio * max(min(lengths), _RATIO_FLOOR):
        return "ratio"
    return None


def _reused(source: Path) -> Subwords:
    vocabulary = data_folder.load_vocabulary(source, read_manifest(source, "data", "run", "model"))
    if not isinstance(vocabulary, Subwords):
        raise UserError(f"{source} has a {vocabulary.unit} vocabulary, and translation needs subwords. Name another.")
    return vocabulary


def preprocess_translation(
    splits: Mapping[str, tuple[Path, Path]],
    out: Path,
    options: Options = Options(),
    language_codes: tuple[str | None, str | None] = (None, None),
    vocab_from: Path | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Manifest:
    """Make the data folder `out` from (source, target) files by split name. Only "train" is filtered."""
    if options.subword_algorithm not in subwords.ALGORITHMS:
        raise unknown_choice("subword algorithm", options.subword_algorithm, subwords.ALGORITHMS)
    if 0 < options.max_ratio < 1:
        raise UserError(f"--max-ratio is {options.max_ratio}. Give at least 1, or 0 for no limit.")
    _check_splits(splits)
    languages = _languages(splits["train"], language_codes)
    model = vocab_from and _reused(vocab_from)
    held_out = [name for name in splits if name != "train"]
    no_pairs = f"No training pair is left from {splits['train'][0]} and {splits['train'][1]}"

    with whole_folder(out) as folder, tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n", dir=folder) as spool:
        announce("Reading")
        for name in held_out:
            pairs: Iterable[Pair] = read_pairs(*splits[name], options.encoding)
            data_writing.keep_text(pairs, data_folder.text_paths(folder, name, languages))
        lines = _spool(read_pairs(*splits["train"], options.encoding), spool)
        sample, characters = subwords.sample_lines(lines, options.subword_sample, options.seed)
        if not sample:
            raise UserError(f"{no_pairs}: each is blank on one side, or far too long. Put one sentence on each line.")
        if not model:
            announce("Learning subwords")
            model = Subwords.train(sample, characters, options.vocab_size, options.subword_algorithm)
        del sample

        announce("Encoding")
        counts: Counter[int] = Counter()
        prefixes = {name: data_folder.binary_prefixes(folder, name, languages) for name in splits}
        fault = functools.partial(_fault, options=options)
        report = {"train": data_writing.binarize(_unspool(spool), model, prefixes["train"], fault, counts)}
        if not report["train"]["kept"]:
            raise UserError(f"{no_pairs}. Raise --max-length or --max-ratio, or check that the lines correspond.")
        if report["train"]["kept"] < 0.8 * report["train"]["read"]:
            logger.warning("Over a fifth of the training pairs were dropped. Check that the two files line up.")
        if (unknown := sum(report["train"]["unknown"]) / sum(report["train"]["tokens"])) > 0.01:
            logger.warning("%.0f%% of the training text is unknown to this vocabulary.", 100 * unknown)
        for name in held_out:
            pairs = (
                (tidy(source), tidy(target)) for source, target in data_folder.stored_pairs(folder, name, languages)
            )
            report[name] = data_writing.binarize(pairs, model, prefixes[name])
            if 0 in report[name]["tokens"]:
                raise UserError(
                    f"{splits[name][report[name]['tokens'].index(0)]} has only blank lines. Check the file."
                )

        contents = {
            "task": "translation",
            "languages": languages,
            "max_length": options.max_length,
            "longest_source": report["train"]["longest"][0],
            "settings": asdict(options) | {"vocab_from": vocab_from and str(vocab_from)},
            "splits": report,
        }
        return data_writing.finish(folder, model, counts, contents)
