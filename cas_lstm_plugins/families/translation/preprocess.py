"""Raw parallel text to a fairseq data folder, in two streaming passes."""

import functools
import itertools
import logging
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families.translation.habits import learn_habits
from cas_lstm_plugins.families.translation.info import TAGS, TASK, TranslationInfo, binary_prefixes, stored_pairs
from cas_lstm_plugins.families.translation.reading import Corpora, CorpusReader, open_corpora
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import CORPUS_WEIGHTS, CorpusStats, DataManifest, SplitStats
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


@dataclass
class _Part:
    """The pairs that one corpus gives to a split."""

    corpus: CorpusReader
    pairs: Iterable[Pair]
    line_numbers: Sequence[int] | None = None  # if some of the corpus's lines went to another split
    count: int = 0  # known once the pairs have been read


_Parts = dict[str, list[_Part]]  # by split


class _Row(NamedTuple):
    """A training pair that may be held out."""

    place: float  # how far through its corpus it is, from 0 to 1
    part: int
    line: int
    pair: Pair


def _prepared(pairs: Iterable[Pair], prepare: protocols.Prepare) -> Iterator[Pair]:
    return ((prepare(source, 0), prepare(target, 1)) for source, target in pairs)


def _joined(parts: Iterable[_Part]) -> Iterator[Pair]:
    """The pairs of one part after another, counted as they pass."""
    for part in parts:
        for pair in part.pairs:
            part.count += 1
            yield pair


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


def _interleaved(parts: Sequence[_Part]) -> Iterator[_Row]:
    """In this order, the end of the training text is the end of every corpus."""
    rows = []
    for number, part in enumerate(parts):
        pairs = list(part.pairs)
        rows += [_Row((line - 0.5) / len(pairs), number, line, pair) for line, pair in enumerate(pairs, 1)]
    yield from sorted(rows)


def _hold_out(parts: _Parts, options: TranslationOptions) -> _Parts:
    """Each corpus gives its share to the splits that are taken from the training text."""
    training = parts["train"]
    drawn = copies.hold_out(
        {name: _interleaved(training) if name == "train" else () for name in parts},
        texts=lambda row: row.pair[:1],  # a source that was seen gives its answer away, in whatever words
        valid_size=options.valid_size,
        test_size=options.test_size,
        method=options.hold_out,
        seed=options.seed,
    )
    if drawn.keys() == parts.keys():
        return parts
    result = dict(parts)
    for name in ["train", *(name for name in drawn if name not in parts)]:
        by_part = [[row for row in drawn[name] if row.part == number] for number in range(len(training))]
        result[name] = [
            _Part(part.corpus, [row.pair for row in rows], [row.line for row in rows])
            for part, rows in zip(training, by_part, strict=True)
            if rows or name == "train"
        ]
    return result


def _select(
    corpora: Mapping[str, Sequence[CorpusReader]],
    options: TranslationOptions,
    protocol: protocols.Protocol | None,
    prepare: protocols.Prepare,
) -> tuple[_Parts, dict[str, protocols.Dropped]]:
    """The pairs of each split, and by split those that a protocol dropped."""
    titles = bool(protocol and protocol.titles)
    keep_entities = bool(protocol and protocol.keep_entities)
    keeps_no_breaks = "\u00a0" in prepare("a\u00a0b", 0)

    def whole(corpus: CorpusReader) -> _Part:
        return _Part(corpus, watch_for_slips(corpus.read(titles, keeps_no_breaks, keep_entities), str(corpus)))

    if protocol and any(len(own) > 1 for own in corpora.values()):
        raise UserError("--protocol prepares one corpus, as its paper did. To add others, use --vocab-from after it.")
    parts = _hold_out({name: list(map(whole, own)) for name, own in corpora.items()}, options)
    if not protocol:
        return parts, {}
    pairs = {name: part.pairs for name, [part] in parts.items()}
    selection = protocol.select(pairs, prepare, options.train_size or protocol.train_size)
    for name, kept in selection.pairs.items():
        if not kept:
            raise UserError(f"--protocol {options.protocol} leaves no pair for '{name}'. Give it more, or other, text.")
        parts[name] = [_Part(corpora.get(name, corpora["train"])[0], kept)]
    return parts, selection.dropped


def _with_protocol(options: TranslationOptions, protocol: protocols.Protocol | None) -> TranslationOptions:
    """A protocol has a size of vocabulary, and filters in place of ours."""
    if protocol is None:
        return options
    vocab_size = options.vocab_size or protocol.vocab_size
    return replace(options, vocab_size=vocab_size, max_length=_PROTOCOL_LENGTH, max_ratio=0)


def _no_pairs(corpora: Iterable[CorpusReader]) -> str:
    return f"No training pair is left from {', '.join(map(str, corpora))}"


def _check_kept(parts: Sequence[_Part], counts: Sequence[SplitStats]) -> None:
    for part, own in zip(parts, counts, strict=True):
        if not own.kept:
            remedy = "Raise --max-length or --max-ratio, or check that the lines correspond."
            raise UserError(f"{_no_pairs([part.corpus])}. {remedy}")
        if own.kept < 0.8 * own.read:
            logger.warning("Over a fifth of the pairs of %s were dropped. Check that its sides line up.", part.corpus)


def _warn_about_training(writer: data_writing.DataWriter, is_new_vocabulary: bool) -> None:
    stats = writer.splits["train"]
    tokens = sum(stats.tokens)
    pieces = sum(piece not in subwords.BYTE_VALUES for piece in writer.vocabulary.pieces)
    if is_new_vocabulary and tokens < _USES_OF_A_SUBWORD * pieces:
        logger.warning("%s subwords are many for so little text. Try a lower --vocab-size.", f"{pieces:,}")
    unknown_share = sum(stats.unknown) / tokens
    if unknown_share > 0.01:
        logger.warning(
            "%.0f%% of the training text is unknown to this vocabulary. Leave out --vocab-from to learn a new one.",
            100 * unknown_share,
        )


def _with_drops(counts: SplitStats, dropped: protocols.Dropped) -> SplitStats:
    return replace(counts, read=counts.read + data_writing.count_dropped(dropped), dropped=counts.dropped | dropped)


def _to_write(parts: Iterable[_Part], pairs: Iterator[Pair], vocabulary: Subwords) -> Iterator[data_writing.Part]:
    """Cuts a split's prepared `pairs` into its parts again."""
    for part in parts:
        tag = [vocabulary.tags[part.corpus.tag]] if part.corpus.tag else []
        yield data_writing.Part(itertools.islice(pairs, part.count), tag, part.line_numbers)


def _keep_split(folder: Path, name: str, parts: Sequence[_Part], languages: Sequence[str]) -> None:
    """Store an evaluation split as it was typed, with the tag of each line if any has one."""
    data_writing.keep_text(_joined(parts), data_folder.text_paths(folder, name, languages))
    if any(part.corpus.tag for part in parts):
        tags = (part.corpus.tag or "" for part in parts for _ in range(part.count))
        data_writing.keep_lines(tags, data_folder.text_path(folder, name, TAGS))


def _overlap_of_references(
    targets: Iterable[str], references: Mapping[str, Iterable[str]]
) -> dict[str, copies.Overlap]:
    """Back-translation gives a reference a new source, so only the targets show that it is training text."""
    training = copies.TrainingText(copies.Fingerprints([line] for line in targets), running_text=True)
    return {name: training.overlap(copies.Fingerprints([line] for line in own)) for name, own in references.items()}


def _corpus_stats(parts: _Parts, counts: Mapping[str, Sequence[SplitStats]]) -> dict[str, list[CorpusStats]] | None:
    if all(len(own) == 1 and not own[0].corpus.tag and own[0].corpus.weight == 1 for own in parts.values()):
        return None
    return {
        name: [
            CorpusStats(
                files=str(part.corpus),
                tag=part.corpus.tag,
                weight=part.corpus.weight if name == "train" else 1,
                counts=own,
            )
            for part, own in zip(parts[name], counts[name], strict=True)
        ]
        for name in parts
    }


def preprocess_translation(
    splits: Mapping[str, Corpora],
    out: Path,
    options: TranslationOptions = TranslationOptions(),
    language_codes: tuple[str | None, str | None] = (None, None),
    vocab_from: Path | None = None,
    announce: Announce = lambda stage: None,
) -> DataManifest:
    """Make the data folder `out` from each split's parallel text, which may be several corpora.

    Only protocols filter held-out text.
    """
    subwords.check_algorithm(options.subword_algorithm)
    if options.bleu_tokenizer:
        make_bleu(options.bleu_tokenizer)  # to refuse it now, if it cannot be used
    if 0 < options.max_ratio < 1:
        raise UserError(f"--max-ratio is {options.max_ratio}. Give at least 1, or 0 for no limit.")
    wanted = PairColumns(languages=language_codes, columns=(options.source_column, options.target_column))
    corpora, languages = open_corpora(splits, wanted, options.encoding, plain=options.lines)
    tags = list(dict.fromkeys(corpus.tag for corpus in corpora["train"]))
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

    with atomic_dir(out) as folder, tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n", dir=folder) as spool:
        announce("Reading")
        parts, protocol_drops = _select(corpora, options, protocol, prepare_training)
        training = parts["train"]
        held_out = [name for name in parts if name != "train"]
        for name in held_out:
            _keep_split(folder, name, parts[name], languages)
        lines = _spool(_prepared(_joined(training), prepare_training), spool)
        sample, characters = subwords.sample_lines(lines, options.subword_sample, options.seed)
        if not sample:
            cause = "each is blank on one side, or far too long"
            raise UserError(f"{_no_pairs(corpora['train'])}: {cause}. Put one sentence on each line.")
        if not vocabulary:
            announce("Learning subwords")
            vocabulary = Subwords.train(sample, characters, options.vocab_size, options.subword_algorithm)
            if protocol and protocol.subword_count:
                vocabulary = vocabulary.frequent(zip(*_unspool(spool), strict=True), protocol.subword_count)
        del sample
        vocabulary = vocabulary.with_tags(filter(None, tags))

        announce("Encoding")
        writer = data_writing.DataWriter(folder, vocabulary, running_text=False, input_sides=1)
        reason_to_drop = functools.partial(_reason_to_drop, options=options)
        prefixes = binary_prefixes(folder, "train", languages)
        train = writer.write_parts("train", _to_write(training, _unspool(spool), vocabulary), prefixes, reason_to_drop)
        _check_kept(training, train)
        _warn_about_training(writer, is_new_vocabulary=not vocab_from)
        warn_of_unwritable(vocabulary, "the training targets", (target for _, target in _unspool(spool)))
        by_corpus = list(zip(corpora["train"], train, strict=True))
        if any(corpus.weight > 1 for corpus, _ in by_corpus):
            weights = (f"{own.kept} {corpus.weight}" for corpus, own in by_corpus)
            data_writing.keep_lines(weights, folder / CORPUS_WEIGHTS)

        counts = {"train": train}
        references = {}
        for name in held_out:
            pairs = stored_pairs(folder, name, languages)
            references[name] = [reference for _, reference in pairs]
            prepared = _prepared(pairs, prepare if name in splits else prepare_training)  # or it was split off that
            prefixes = binary_prefixes(folder, name, languages)
            counts[name] = writer.write_parts(name, _to_write(parts[name], prepared, vocabulary), prefixes)
            if 0 in (tokens := writer.splits[name].tokens):
                blank = parts[name][0].corpus.sides[tokens.index(0)]
                raise UserError(f"{blank} has only blank lines for '{name}'. Check the file.")
        if len(training) > 1:
            writer.overlap = _overlap_of_references((target for _, target in _unspool(spool)), references)
        spooled = writer.splits["train"].read
        for name, dropped in protocol_drops.items():
            writer.splits[name] = _with_drops(writer.splits[name], dropped)
            counts[name] = [writer.splits[name]]
        info = TranslationInfo(
            languages=languages,
            max_length=options.max_length,
            longest_source=max(own.longest[0] - bool(corpus.tag) for corpus, own in by_corpus),
            bleu_tokenizer=options.bleu_tokenizer or choose_bleu_tokenizer(list(itertools.chain(*references.values()))),
            sentence_ends=options.sentence_ends,
            habits=None if form else learn_habits(_unspool(spool), spooled, languages[0], options.sentence_ends),
            tags=tags if any(tags) else None,
        )
        settings = replace(options, vocab_size=options.vocab_size or subwords.DEFAULT_SIZE)
        return writer.finish(
            task=TASK,
            unit="subword",
            info=info,
            text_form=form,
            partial=partial_reasons(path for own in corpora.values() for corpus in own for path in corpus.sides),
            corpora=_corpus_stats(parts, counts),
            settings=asdict(settings) | {"vocab_from": vocab_from and str(vocab_from)},
            dictionaries=[f"dict.{language}.txt" for language in languages],
        )
