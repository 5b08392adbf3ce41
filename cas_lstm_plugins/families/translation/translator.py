"""Raw text in, raw text out: what `cas_lstm_plugins.load` returns for a translation model."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from cas_lstm_plugins.analysis.embedding import Embedding, embed_lines
from cas_lstm_plugins.analysis.words import WordReader
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.loaded import LoadedModel, Origin, with_keywords_of
from cas_lstm_plugins.families.translation.alignment import Alignment, AttendedPart, WordAligner, traced_alignment
from cas_lstm_plugins.families.translation.ensemble import Ensemble, Hypothesis, Tokens
from cas_lstm_plugins.families.translation.evaluation import TranslationEvalOptions, TranslationMetrics
from cas_lstm_plugins.families.translation.info import (
    Tags,
    choose_tag,
)
from cas_lstm_plugins.families.translation.multi_device import MultiDeviceEnsemble
from cas_lstm_plugins.families.translation.sentences import (
    Sentence,
    SentenceFinder,
    copied,
    joined,
    missing_numbers,
    traced_tokens,
    whole_line,
)
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM, Decoding, Sampling, Scored, search_options
from cas_lstm_plugins.records import checked_options
from cas_lstm_plugins.text.files.lines import LineWarnings, checked_lines, chunks
from cas_lstm_plugins.text.sentences.documents import Passage, read_passages
from cas_lstm_plugins.text.sentences.spans import Fragment
from cas_lstm_plugins.text.sentences.splitting import Splitter, cut_to_limit, join_sentences
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS, Subwords
from cas_lstm_plugins.text.vocabularies.text_forms import TextForm
from cas_lstm_plugins.text.vocabularies.unknown_text import listing

_HYPOTHESES_AT_ONCE = 10_000
_ALWAYS_SCORED = 1024  # subwords; a pair of this length is scored however short the training pairs were


@dataclasses.dataclass
class _Candidate:
    """A hypothesis, with its text spelt as `score` would spell it."""

    text: str
    tokens: Tokens
    log_prob: float
    searched_tokens: Tokens  # as the search spelt it


@dataclasses.dataclass(frozen=True)
class _Pair:
    """A raw line and a raw translation, and the tokens of each as one part or as several."""

    number: int
    source: str
    target: str
    parts: list[tuple[Tokens, Tokens]]


@dataclasses.dataclass(frozen=True)
class _Job:
    """A sentence to translate."""

    number: int  # of its passage's first line
    sentence: Sentence
    parts: list[Tokens]  # several if it is too long


@dataclasses.dataclass
class _Output:
    """One translation of a job, as the model wrote it."""

    job: _Job
    parts: Sequence[_Candidate]
    alignment: Alignment | None = None

    @property
    def text(self) -> str:
        return join_sentences(part.text for part in self.parts)


@dataclasses.dataclass(frozen=True)
class Translation:
    scored: Scored
    as_written: str  # in the model's text form
    alignment: Alignment | None


def _scored(candidate: _Candidate, decoding: Decoding) -> Scored:
    return decoding.scored(candidate.text, candidate.log_prob, len(candidate.tokens) + 1)


def _warn_of_losses(passage: Passage, outputs: Sequence[_Output], translation: str, warnings: LineWarnings) -> None:
    if missing := missing_numbers(passage.text, translation):
        warnings.warn(passage.number, "has a number that its translation lacks", f"{listing(missing)}.")
    if not all(output.text for output in outputs):
        warnings.warn(passage.number, "has a sentence with an empty translation", "the model wrote nothing for it.")


def _without_line_end(line: str) -> str:
    """The lines of an open file have one. A whole document keeps its own."""
    bare = line.removesuffix("\n").removesuffix("\r")
    return line if "\n" in bare else bare


def _blocks_of(lines: Iterable[str]) -> Iterator[list[str]]:
    return chunks(map(_without_line_end, checked_lines(lines)))


def _checked_pairs(sources: Iterable[str], targets: Iterable[str]) -> list[tuple[str, str]]:
    sources = list(checked_lines(sources))
    targets = list(checked_lines(targets))
    if len(sources) != len(targets):
        raise UserError(f"There are {len(sources)} sources but {len(targets)} targets. Give one of each per pair.")
    return list(zip(sources, targets, strict=True))


class Translator(LoadedModel):
    """Translates and scores raw text. Results come in the order of the input.

    The keyword options of its methods are the fields of `Decoding`: `beam`, `length_penalty`, `batch_size`,
    `max_length`, `sentence_ends` and `shape`. With `sample=True`, translations are drawn at random, and `temperature`,
    `top_k`, `top_p` and `seed` are as in `Sampling`. `tag` chooses among the `tags` that the model was trained with.
    `translate`, `nbest`, `score`, `align`, `embed` and `evaluate` are the public interface. The rest may change.

    Example:
        >>> translator = cas_lstm_plugins.load("run")
        >>> translator.translate(["Ein Hund rennt."], beam=4)
        ['A dog runs.']
        >>> translator.translate(["Ein Hund rennt."], sample=True, top_k=10, seed=1)
        ['A dog is running.']
    """

    def __init__(
        self,
        ensemble: Ensemble | MultiDeviceEnsemble,
        subwords: Subwords,
        form: TextForm,
        finder: SentenceFinder | None,
        max_length: int,
        longest_source: int,
        sentence_ends: str | None = None,
        *,
        tags: Tags = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(origin)
        self._ensemble = ensemble
        self._subwords = subwords
        self._form = form
        self._finder = finder
        self._max_length = max_length
        self._longest_source = longest_source
        self._sentence_ends = sentence_ends
        self._tags = tags
        self._tag: str | None = None

    @property
    def tags(self) -> list[str]:
        """The names that `tag` may have."""
        return [name for name in self._tags or () if name]

    def tagged(self, tag: str | None) -> "Translator":
        """The same model, which puts this tag before every sentence. See `choose_tag` for None."""
        tagged = copy.copy(self)
        tagged._tag = choose_tag(self._tags, self._tag if tag is None else tag)
        return tagged

    @property
    def _prefix(self) -> Tokens:
        name = choose_tag(self._tags, self._tag)
        return [self._subwords.tags[name]] if name else []

    def _after_tag(self, sources: Iterable[Tokens]) -> list[Tokens]:
        """What the encoder reads."""
        prefix = self._prefix
        return [prefix + source for source in sources]

    def _with_tag(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[tuple[Tokens, Tokens]]:
        prefix = self._prefix
        return [(prefix + source, target) for source, target in pairs]

    def translate(self, lines: Iterable[str], *, tag: str | None = None, **options: Any) -> list[str]:
        """The best translation of each line. A blank line gives a blank line.

        Args:
            lines: The lines of a document, each with any number of sentences. A string with line breaks in it is a
                whole document.
        """
        return [hypotheses[0].text for hypotheses in self.nbest(lines, 1, tag=tag, **options)]

    def nbest(self, lines: Iterable[str], n: int, *, tag: str | None = None, **options: Any) -> list[list[Scored]]:
        """The `n` best translations of each line, best first. A blank line has just one, which is blank.

        Args:
            lines: Raw sentences.
            n: How many translations each gets. The beam is at least this wide. With `sample=True` they are independent
                samples, in the order in which they were drawn.
        """
        decoding, sampling = search_options(**options)
        blocks = self.tagged(tag).translate_blocks(_blocks_of(lines), n, decoding, sampling)
        return [[found.scored for found in line] for block in blocks for line in block]

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, tag: str | None = None, **options: Any
    ) -> list[Scored]:
        """How likely each target is as the translation of its source.

        Args:
            sources: Raw sentences.
            targets: A raw translation of each.
        """
        return list(self.tagged(tag).score_pairs(_checked_pairs(sources, targets), checked_options(Decoding, options)))

    def align(
        self,
        sources: Iterable[str],
        targets: Iterable[str] | None = None,
        characters: bool = False,
        *,
        tag: str | None = None,
        **options: Any,
    ) -> list[Alignment]:
        """An `Alignment` of the words of each source and its translation, from the model's attention.

        Args:
            sources: Raw sentences.
            targets: A raw translation of each. By default the model's own.
            characters: Whether each character is a word in scripts that have no spaces, such as Chinese.
        """
        model = self.tagged(tag)
        if targets is not None:
            return list(
                model.align_pairs(_checked_pairs(sources, targets), checked_options(Decoding, options), characters)
            )
        decoding, sampling = search_options(**options)
        blocks = model.translate_blocks(_blocks_of(sources), 1, decoding, sampling, aligned=True, characters=characters)
        return [found.alignment for block in blocks for [found] in block if found.alignment]

    def embed(self, lines: Iterable[str], *, tag: str | None = None, **options: Any) -> Tensor | list[Tensor]:
        """The encoder's states as float32 [lines, width] on the CPU, or with `pool="word"`, a list of [words, width].

        Args:
            lines: Raw sentences in the source language.
            **options: The fields of `Embedding`, such as `layer`, `pool` and `readings`.
        """
        prefix = self.tagged(tag)._prefix
        limit = self._ensemble.max_tokens + 1 - len(prefix)
        reader = WordReader(self._subwords, "subword", lambda line: self._form.prepare(line, 0), limit)
        return embed_lines(
            self._ensemble.encoders, reader, checked_lines(lines), checked_options(Embedding, options), prefix
        )

    @with_keywords_of(TranslationEvalOptions)
    def evaluate(self, options: TranslationEvalOptions) -> TranslationMetrics:
        """BLEU and chrF, as `casctl evaluate` gives them. The arguments are the fields of `TranslationEvalOptions`.

        Example:
            >>> translator.evaluate(["Ein Hund rennt im Park."], ["A dog runs in the park."]).bleu
            100.0
        """
        return self._evaluate(options, TranslationMetrics)

    def translate_lines(
        self, lines: Sequence[str], tags: Sequence[str | None], decoding: Decoding
    ) -> list[Translation]:
        """The best translation of each of some unrelated lines, with its own tag."""
        decoding = dataclasses.replace(decoding, shape="lines")
        models = {tag: self.tagged(tag) for tag in tags}
        best = {}
        for tag, model in models.items():
            own = [line if line_tag == tag else "" for line, line_tag in zip(lines, tags, strict=True)]  # keeps numbers
            best[tag] = [found for block in model.translate_blocks([own], 1, decoding) for [found] in block]
        return [best[tag][number] for number, tag in enumerate(tags)]

    def translate_blocks(
        self,
        blocks: Iterable[Sequence[str]],
        n: int,
        decoding: Decoding,
        sampling: Sampling | None = None,
        *,
        aligned: bool = False,
        characters: bool = False,
    ) -> Iterator[list[list[Translation]]]:
        """`nbest` for a stream, with alignments if they are wanted. Each block is answered before the next is read."""
        if sampling:
            sampling = dataclasses.replace(sampling, samples=n, seed=sampling.seed_or_fresh())
        elif (beam := decoding.beam_for(n)) > (widest := len(self._subwords.pieces) - SPECIALS):
            raise UserError(f"A beam of {beam} is wider than the vocabulary. Give at most {widest}.")
        if decoding.sentence_ends is None:
            decoding = dataclasses.replace(decoding, sentence_ends=self._sentence_ends)
        by_character = characters or not aligned  # spans are placed among characters where there are no spaces
        shape = decoding.shape if self._finder else "lines"
        with LineWarnings() as warnings:
            for block in read_passages(blocks, shape, join_lines=not aligned):
                for passages in chunks(block, max(1, _HYPOTHESES_AT_ONCE // max(n, decoding.beam or 0, DEFAULT_BEAM))):
                    jobs = [self._jobs(passage, decoding, warnings) for passage in passages]
                    outputs = self._outputs(jobs, n, decoding, sampling, warnings)
                    flat = [output for ranks in outputs for rank in ranks for output in rank]
                    wanted = [output for output in flat if aligned or output.job.sentence.spans]
                    self._align_outputs(wanted, decoding, by_character, warnings if aligned else None)
                    yield [
                        line
                        for passage, ranks in zip(passages, outputs, strict=True)
                        for line in self._lines(passage, ranks, decoding, aligned, by_character, warnings)
                    ]

    def _jobs(self, passage: Passage, decoding: Decoding, warnings: LineWarnings) -> list[_Job]:
        finder = self._finder
        sentences = finder.sentences(passage, decoding.sentence_ends) if finder else whole_line(passage)
        return [
            _Job(passage.number, sentence, self._parts(passage.number, sentence.text, decoding, warnings))
            for sentence in sentences
        ]

    def _outputs(
        self, jobs: list[list[_Job]], n: int, decoding: Decoding, sampling: Sampling | None, warnings: LineWarnings
    ) -> list[list[list[_Output]]]:
        """By passage, rank and sentence. A passage's second best joins its sentences' second best, and so on."""
        parts_by_line = {own[0].number: [part for job in own for part in job.parts] for own in jobs if own}
        if sampling:
            by_part = iter(self._sample(parts_by_line, decoding, sampling))
        else:
            by_part = iter(self._search(parts_by_line, n, decoding))
        outputs = []
        for own in jobs:
            by_job = []
            for job in own:
                candidates = [next(by_part) for _ in job.parts]
                if any(map(self._was_cut, job.parts, candidates)):
                    warnings.warn(job.number, "reached the output limit", "its translation may be cut short.")
                by_job.append([_Output(job, parts) for parts in zip(*candidates, strict=False)])
            outputs.append([list(rank) for rank in zip(*by_job, strict=False)] or [[]])
        return outputs

    def _was_cut(self, source: Tokens, candidates: list[_Candidate]) -> bool:
        limit = self._ensemble.output_limit(len(self._prefix) + len(source))
        return any(len(found.searched_tokens) >= limit for found in candidates)

    def _align_outputs(
        self, outputs: list[_Output], decoding: Decoding, characters: bool, warnings: LineWarnings | None
    ) -> None:
        pairs = [
            _Pair(
                number=output.job.number,
                source=output.job.sentence.text,
                target=self._form.restore(output.text),
                parts=[(source, found.tokens) for source, found in zip(output.job.parts, output.parts, strict=True)],
            )
            for output in outputs
        ]
        for output, alignment in zip(outputs, self._align(pairs, decoding, characters, warnings), strict=True):
            output.alignment = alignment

    def _restored(self, output: _Output, characters: bool) -> list[Fragment]:
        sentence = output.job.sentence
        if self._finder and [part.searched_tokens for part in output.parts] == output.job.parts:
            return copied(sentence.raw, sentence.start)  # a name, say, which should stay just as it was typed
        if self._finder:
            return self._finder.restored(sentence, output.text, output.alignment, characters)
        if output.alignment:
            return list(itertools.starmap(Fragment, traced_tokens(sentence, output.alignment, characters)))
        return [Fragment(self._form.restore(output.text), 0)]

    def _lines(
        self,
        passage: Passage,
        ranks: list[list[_Output]],
        decoding: Decoding,
        aligned: bool,
        characters: bool,
        warnings: LineWarnings,
    ) -> list[list[Translation]]:
        """The translations of each of a passage's lines. The first line has the score of the whole."""
        by_line: list[list[Translation]] = [[] for _ in range(passage.line_count)]
        for outputs in ranks:
            sentences = [output.job.sentence for output in outputs]
            fragments = joined(passage, sentences, [self._restored(output, characters) for output in outputs])
            text = "".join(fragment.text for fragment in fragments)
            if self._finder and not by_line[0]:
                _warn_of_losses(passage, outputs, text, warnings)
            parts = [part for output in outputs for part in output.parts]
            alignment = traced_alignment(passage.text, fragments, characters) if aligned else None
            for translations, line in zip(by_line, passage.lines(text), strict=True):
                log_prob = sum((part.log_prob for part in parts), 0.0)
                scored = decoding.scored(line, log_prob, tokens=sum(len(part.tokens) + 1 for part in parts))
                translations.append(Translation(scored, join_sentences(part.text for part in parts), alignment))
                parts = []
        return by_line

    def _encode(self, number: int, line: str, warnings: LineWarnings) -> Tokens:
        unknown = listing(self._subwords.unknown(line))
        if unknown and self._subwords.has_bytes:
            detail = f"it reads {unknown} as bytes, and may leave them out."
            warnings.warn(number, "has characters that are unknown to the vocabulary", detail)
        elif unknown:
            warnings.warn(number, "has characters that the model never saw", f"it reads {unknown} as unknown.")
        return self._subwords.encode([line])[0]

    def _parts(self, number: int, sentence: str, decoding: Decoding, warnings: LineWarnings) -> list[Tokens]:
        """A sentence as one source, or as several if it is too long."""
        prepared = self._form.prepare(sentence, 0)
        tokens = self._encode(number, prepared, warnings)
        limit = min(decoding.max_length or self._max_length, self._ensemble.max_tokens - len(self._prefix))
        if len(tokens) <= min(limit, decoding.max_length or self._longest_source):
            return [tokens]
        if self._finder and self._finder.finds_single_sentences:
            sentences = [tokens]
        else:  # it may be several yet, if the model is used to paragraphs, or to a protocol's lines
            sentences = self._subwords.encode(Splitter(marks=decoding.sentence_ends).split(prepared))
        parts = [part for own in sentences for part in cut_to_limit(own, self._subwords, limit)]
        over_limit = len(tokens) > limit
        kind = "is over the model's length limit" if over_limit else "is longer than any training sentence"
        usual = limit if over_limit else self._longest_source
        outcome = f"it is split and translated in {len(parts)} parts" if len(parts) > 1 else "words may be left out"
        warnings.warn(number, kind, f"{len(tokens)} subwords against {usual}, so {outcome}.")
        return parts

    def _candidates(self, hypotheses: list[Hypothesis]) -> list[_Candidate]:
        candidates = []
        for hypothesis in hypotheses:
            text = self._subwords.decode(hypothesis.tokens)
            usual = self._subwords.encode_by_word(text)
            can_be_scored = len(usual) <= self._ensemble.max_tokens
            tokens = usual if can_be_scored else hypothesis.tokens
            candidates.append(
                _Candidate(text=text, tokens=tokens, log_prob=hypothesis.log_prob, searched_tokens=hypothesis.tokens)
            )
        return candidates

    def _search(self, parts_by_line: dict[int, list[Tokens]], n: int, decoding: Decoding) -> list[list[_Candidate]]:
        """The `n` best for each part."""
        sources = self._after_tag(part for parts in parts_by_line.values() for part in parts)
        found = self._ensemble.search(sources, decoding.beam_for(n), decoding.batch_size)
        return [
            sorted(candidates, key=lambda candidate: -_scored(candidate, decoding).score)[:n]
            for candidates in self._rescored(sources, found, decoding)
        ]

    def _sample(
        self, parts_by_line: dict[int, list[Tokens]], decoding: Decoding, sampling: Sampling
    ) -> list[list[_Candidate]]:
        """The samples of each part. Their seeds follow from the line's number, and not from its batch or device."""
        sources = self._after_tag(part for parts in parts_by_line.values() for part in parts)
        places = [(number, place) for number, parts in parts_by_line.items() for place in range(len(parts))]
        jobs = [
            (source, f"{sampling.seed} {number} {place} {sample}")
            for source, (number, place) in zip(sources, places, strict=True)
            for sample in range(sampling.samples)
        ]
        found = self._ensemble.sample(jobs, sampling, decoding.batch_size)
        return self._rescored(sources, list(chunks(found, sampling.samples)), decoding)

    def _rescored(
        self, sources: list[Tokens], found: list[list[Hypothesis]], decoding: Decoding
    ) -> list[list[_Candidate]]:
        by_source = [self._candidates(hypotheses) for hypotheses in found]

        # The search can spell a text with unusual subwords. Those are scored again, so that a text has one score
        # wherever it is met.
        respelt = [
            (source, candidate)
            for source, candidates in zip(sources, by_source, strict=True)
            for candidate in candidates
            if candidate.tokens != candidate.searched_tokens
        ]
        pairs = [(source, candidate.tokens) for source, candidate in respelt]
        for (_, candidate), log_prob in zip(respelt, self._ensemble.log_probs(pairs, decoding.batch_size), strict=True):
            candidate.log_prob = log_prob
        return by_source

    def score_pairs(self, pairs: Iterable[tuple[str, str]], decoding: Decoding) -> Iterator[Scored]:
        """`score` for a stream."""
        with LineWarnings() as warnings:
            for chunk in self._encoded_pairs(pairs, decoding, warnings):
                encoded = self._with_tag([pair.parts[0] for pair in chunk])
                log_probs = self._ensemble.log_probs(encoded, decoding.batch_size)
                for pair, (_, target), log_prob in zip(chunk, encoded, log_probs, strict=True):
                    yield decoding.scored(pair.target, log_prob, len(target) + 1)

    def align_pairs(
        self, pairs: Iterable[tuple[str, str]], decoding: Decoding, characters: bool
    ) -> Iterator[Alignment]:
        """`align` for a stream of sources with their given translations."""
        with LineWarnings() as warnings:
            for chunk in self._encoded_pairs(pairs, decoding, warnings):
                yield from self._align(chunk, decoding, characters, warnings)

    def _align(
        self, pairs: list[_Pair], decoding: Decoding, characters: bool, warnings: LineWarnings | None
    ) -> Iterator[Alignment]:
        aligner = WordAligner(self._subwords, self._form, characters)
        all_parts = [part for pair in pairs for part in pair.parts]
        with_tag = self._ensemble.attention(self._with_tag(all_parts), decoding.batch_size)
        attention = (weights[:, len(self._prefix) :] for weights in with_tag)
        for pair in pairs:
            if warnings and (aligner.misses_words(pair.source) or aligner.misses_words(pair.target)):
                remedy = "whole phrases are aligned. Segment the text, or add --align-characters."
                warnings.warn(pair.number, "has no spaces between its words", remedy)
            parts = [AttendedPart(source, target, next(attention)) for source, target in pair.parts]
            yield aligner.align(pair.source, pair.target, parts)

    def _encoded_pairs(
        self, pairs: Iterable[tuple[str, str]], decoding: Decoding, warnings: LineWarnings
    ) -> Iterator[list[_Pair]]:
        longest_output = self._ensemble.output_limit(decoding.max_length or self._max_length)
        limit = min(max(_ALWAYS_SCORED, longest_output), self._ensemble.max_tokens)
        for chunk in chunks(enumerate(pairs, 1)):
            yield [self._encode_pair(number, pair, limit, warnings) for number, pair in chunk]

    def _encode_pair(self, number: int, pair: tuple[str, str], limit: int, warnings: LineWarnings) -> _Pair:
        source = self._encode(number, self._form.prepare(pair[0], 0), warnings)
        target = self._encode(number, self._form.prepare(pair[1], 1), warnings)
        length = max(len(self._prefix) + len(source), len(target))
        if length > limit:
            raise UserError(
                f"Line {number} has {length} subwords, and at most {limit} can be scored or aligned. "
                "Split that pair into sentences."
            )
        return _Pair(number=number, source=pair[0], target=pair[1], parts=[(source, target)])
