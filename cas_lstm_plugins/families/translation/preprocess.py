"""Raw parallel text to a fairseq data folder, in two streaming passes."""

import functools
import logging
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families.translation.habits import learn_habits
from cas_lstm_plugins.families.translation.info import TASK, TranslationInfo, binary_prefixes, stored_pairs
from cas_lstm_plugins.families.translation.reading import ParallelCorpus, SplitFiles
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.text import copies
from cas_lstm_plugins.text.bleu_tokenizers import choose_bleu_tokenizer, make_bleu
from cas_lstm_plugins.text.files.pairs import PairColumns
from cas_lstm_plugins.text.slips import watch_for_slips
from cas_lstm_plugins.text.vocabularies import subwords
from cas_lstm_plugins.text.vocabularies.subwords import Subwords
from cas_lstm_plugins.text.vocabularies.text_forms import text_form
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_of_unwritable

logger = logging.getLogger(__name__)

_PROTOCOL_LENGTH = 1000  # subwords; more than any pair that a protocol keeps
_USES_OF_A_SUBWORD = 3  # on average; with fewer, most are seen once or never
_RATIO_FLOOR = 5  # subwords; a shorter side counts as this long, since "Ja." may well take a whole phrase


@dataclass(frozen=True, kw_only=True)
class TranslationOptions:
    vocab_size: int | None = None  # the protocol's, or else `Subwords.train`'s default
    subword_algorithm: str = "bpe"
    subword_sample: int = 1_000_000  # lines
    max_length: int = 250  # subwords
    max_ratio: float = 3.0
    encoding: str = "utf-8"
    seed: int = 1
    protocol: str | None = None
    train_size: int | None = None  # for a protocol that samples
    valid_size: float | None = None  # lines, or a share, to take from the training text
    test_size: float | None = None
    hold_out: str = "end"  # where they are taken from
    source_column: str | None = None
    target_column: str | None = None
    lines: bool = False  # whether every line is text, even in what looks like a table
    bleu_tokenizer: str | None = None  # by default one that suits the references
    sentence_ends: str | None = None  # by default those of every script


def _prepared(pairs: Iterable[Pair], prepare: protocols.Prepare) -> Iterator[Pair]:
    return ((prepare(source, 0), prepare(target, 1)) for source, target in pairs)


def _spool(pairs: Iterable[Pair], file: IO[str]) -> Iterator[str]:
    """Write prepared pairs to `file`, as a pipe cannot be read twice. Yields the lines of those with no blank side."""
    for pair in pairs:
        file.write("\t".join(pair) + "\n")
        if all(pair):
            yield from pair


def _unspool(file: IO[str]) -> Iterator[Pair]:
    file.seek(0)
    for line in file:
        source, _, target = line[:-1].partition("\t")
        yield source, target


def _reason_to_drop(lengths: list[int], options: TranslationOptions) -> str | None:
    if min(lengths) == 0:
        return "empty"
    if max(lengths) > options.max_length:
        return "too_long"
    if options.max_ratio and max(lengths) > options.max_ratio * max(min(lengths), _RATIO_FLOOR):
        return "ratio"
    return None


def _reused_subwords(source: Path, protocol: protocols.Protocol | None) -> tuple[Subwords, str | None]:
    """Its subwords, and the form of the text that they were learnt from."""
    manifest, vocabulary = data_folder.reused_vocabulary(source)
    if protocol and protocol.text_form != manifest.text_form:
        raise UserError(f"{source} was not made by this protocol. Leave out --protocol or --vocab-from.")
    if not isinstance(vocabulary, Subwords):
        raise UserError(f"{source} has a {vocabulary.unit} vocabulary, and translation needs subwords. Name another.")
    return vocabulary, manifest.text_form


def _find_protocol(options: TranslationOptions, splits: Container[str]) -> protocols.Protocol | None:
    if options.protocol is not None and options.protocol not in protocols.TRANSLATION:
        raise unknown_choice("protocol", options.protocol, protocols.TRANSLATION)
    protocol = protocols.TRANSLATION.get(options.protocol or "")
    if options.train_size and not (protocol and protocol.train_size):
        raise UserError("--train-size is for --protocol europarl. Add that, or leave it out.")
    if "valid" not in splits and options.valid_size is None and not (protocol and protocol.makes_valid):
        raise UserError(
            "Training needs validation text. Give --valid SRC TGT or --valid-pairs FILE, or split some off with "
            "--valid-size."
        )
    return protocol


def _select(
    corpus: ParallelCorpus,
    options: TranslationOptions,
    protocol: protocols.Protocol | None,
    prepare: protocols.Prepare,
) -> protocols.Selection:
    titles = bool(protocol and protocol.titles)
    keep_entities = bool(protocol and protocol.keep_entities)
    keeps_no_breaks = "\u00a0" in prepare("a\u00a0b", 0)
    by_file = {
        name: watch_for_slips(corpus.read(name, titles, keeps_no_breaks, keep_entities), corpus.describe(name))
        for name in corpus.splits
    }
    pairs = copies.hold_out(
        by_file,
        texts=lambda pair: pair[:1],  # a source that was seen gives its answer away, in whatever words
        valid_size=options.valid_size,
        test_size=options.test_size,
        method=options.hold_out,
        seed=options.seed,
    )
    if not protocol:
        return protocols.Selection(pairs)
    selection = protocol.select(pairs, prepare, options.train_size or protocol.train_size)
    for name, kept in selection.pairs.items():
        if not kept:
            raise UserError(f"--protocol {options.protocol} leaves no pair for '{name}'. Give it more, or other, text.")
    return selection


def _with_protocol(options: TranslationOptions, protocol: protocols.Protocol | None) -> TranslationOptions:
    """A protocol has a size of vocabulary, and filters in place of ours."""
    if protocol is None:
        return options
    vocab_size = options.vocab_size or protocol.vocab_size
    return replace(options, vocab_size=vocab_size, max_length=_PROTOCOL_LENGTH, max_ratio=0)


def _warn_about_training(writer: data_writing.DataWriter, is_new_vocabulary: bool) -> None:
    stats = writer.splits["train"]
    tokens = sum(stats.tokens)
    pieces = sum(piece not in subwords.BYTE_VALUES for piece in writer.vocabulary.pieces)
    if stats.kept < 0.8 * stats.read:
        logger.warning("Over a fifth of the training pairs were dropped. Check that the two files line up.")
    if is_new_vocabulary and tokens < _USES_OF_A_SUBWORD * pieces:
        logger.warning("%s subwords are many for so little text. Try a lower --vocab-size.", f"{pieces:,}")
    unknown_share = sum(stats.unknown) / tokens
    if unknown_share > 0.01:
        logger.warning(
            "%.0f%% of the training text is unknown to this vocabulary. Leave out --vocab-from to learn a new one.",
            100 * unknown_share,
        )


def _add_protocol_drops(writer: data_writing.DataWriter, selection: protocols.Selection) -> None:
    for name, dropped in selection.dropped.items():
        stats = writer.splits[name]
        read = stats.read + data_writing.count_dropped(dropped)
        writer.splits[name] = replace(stats, read=read, dropped=stats.dropped | dropped)


def preprocess_translation(
    splits: Mapping[str, SplitFiles],
    out: Path,
    options: TranslationOptions = TranslationOptions(),
    language_codes: tuple[str | None, str | None] = (None, None),
    vocab_from: Path | None = None,
    announce: Announce = lambda stage: None,
) -> DataManifest:
    """Make the data folder `out` from each split's (source, target) files, or its one file of pairs.

    Only protocols filter held-out text.
    """
    subwords.check_algorithm(options.subword_algorithm)
    if options.bleu_tokenizer:
        make_bleu(options.bleu_tokenizer)  # to refuse it now, if it cannot be used
    if 0 < options.max_ratio < 1:
        raise UserError(f"--max-ratio is {options.max_ratio}. Give at least 1, or 0 for no limit.")
    wanted = PairColumns(languages=language_codes, columns=(options.source_column, options.target_column))
    corpus = ParallelCorpus(splits, wanted, options.encoding, plain=options.lines)
    languages = corpus.languages
    protocol = _find_protocol(options, splits)
    options = _with_protocol(options, protocol)
    vocabulary = None
    form = protocol.text_form if protocol else None
    if vocab_from:
        vocabulary, form = _reused_subwords(vocab_from, protocol)
    prepare = text_form(form, languages).prepare
    prepare_training = prepare
    if protocol:  # its filters prepare each line a first time
        prepare_training = functools.cache(text_form(form, languages).prepare_training)
    no_pairs = f"No training pair is left from {corpus.describe('train')}"

    with atomic_dir(out) as folder, tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n", dir=folder) as spool:
        announce("Reading")
        selection = _select(corpus, options, protocol, prepare_training)
        held_out = [name for name in selection.pairs if name != "train"]
        for name in held_out:
            data_writing.keep_text(selection.pairs[name], data_folder.text_paths(folder, name, languages))
        lines = _spool(_prepared(selection.pairs["train"], prepare_training), spool)
        sample, characters = subwords.sample_lines(lines, options.subword_sample, options.seed)
        if not sample:
            raise UserError(f"{no_pairs}: each is blank on one side, or far too long. Put one sentence on each line.")
        if not vocabulary:
            announce("Learning subwords")
            vocabulary = Subwords.train(sample, characters, options.vocab_size, options.subword_algorithm)
            if protocol and protocol.subword_count:
                vocabulary = vocabulary.frequent(zip(*_unspool(spool), strict=True), protocol.subword_count)
        del sample

        announce("Encoding")
        writer = data_writing.DataWriter(folder, vocabulary, running_text=False, input_sides=1)
        reason_to_drop = functools.partial(_reason_to_drop, options=options)
        train = writer.write_split(
            "train", _unspool(spool), binary_prefixes(folder, "train", languages), reason_to_drop
        )
        if not train.kept:
            raise UserError(f"{no_pairs}. Raise --max-length or --max-ratio, or check that the lines correspond.")
        _warn_about_training(writer, is_new_vocabulary=not vocab_from)
        warn_of_unwritable(vocabulary, "the training targets", (target for _, target in _unspool(spool)))
        references = []
        for name in held_out:
            pairs = stored_pairs(folder, name, languages)
            references += [reference for _, reference in pairs]
            prepared = _prepared(pairs, prepare if name in splits else prepare_training)  # or it was split off that
            stats = writer.write_split(name, prepared, binary_prefixes(folder, name, languages))
            if 0 in stats.tokens:
                blank = corpus.sides(name if name in splits else "train")[stats.tokens.index(0)]
                raise UserError(f"{blank} has only blank lines for '{name}'. Check the file.")
        _add_protocol_drops(writer, selection)
        info = TranslationInfo(
            languages=languages,
            max_length=options.max_length,
            longest_source=train.longest[0],
            bleu_tokenizer=options.bleu_tokenizer or choose_bleu_tokenizer(references),
            sentence_ends=options.sentence_ends,
            habits=None if form else learn_habits(_unspool(spool), train.read, languages[0], options.sentence_ends),
        )
        settings = replace(options, vocab_size=options.vocab_size or subwords.DEFAULT_SIZE)
        return writer.finish(
            task=TASK,
            unit="subword",
            info=info,
            text_form=form,
            partial=partial_reasons(path for name in splits for path in corpus.sides(name)),
            settings=asdict(settings) | {"vocab_from": vocab_from and str(vocab_from)},
            dictionaries=[f"dict.{language}.txt" for language in languages],
        )
