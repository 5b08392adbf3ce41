"""What `cas_lstm_plugins.load` returns for a language model."""

import dataclasses
import functools
import itertools
import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cas_lstm_plugins.analysis.embedding import Embedding, embed_lines
from cas_lstm_plugins.analysis.parsing import ParseMetrics, Parser
from cas_lstm_plugins.analysis.suites.pairs import PairColumns
from cas_lstm_plugins.analysis.suites.reading import all_items, read_suites
from cas_lstm_plugins.analysis.suites.scoring import SuiteMetrics, score_suites
from cas_lstm_plugins.analysis.surprisal import ScoredWords, WordScorer
from cas_lstm_plugins.analysis.words import WordReader
from cas_lstm_plugins.architectures.base import NO_LIMIT
from cas_lstm_plugins.corpora.benchmarks import Item
from cas_lstm_plugins.corpora.streams import Tokens
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.lm.metrics import LMMetrics
from cas_lstm_plugins.families.lm.options import LMEvalOptions
from cas_lstm_plugins.families.loaded import LoadedModel, Origin, with_keywords_of
from cas_lstm_plugins.inference.batching import map_batches, mean_log_probs, padded
from cas_lstm_plugins.inference.decoding import Decoding, Sampling, ScoredLine
from cas_lstm_plugins.inference.scoring import TokenScorer, warm_start
from cas_lstm_plugins.inference.search import Search
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import checked_options
from cas_lstm_plugins.text.files.lines import LineWarnings, checked_lines, chunks
from cas_lstm_plugins.text.trees import read_trees
from cas_lstm_plugins.text.vocabularies.subwords import EOS, UNK
from cas_lstm_plugins.text.vocabularies.units import Vocabulary, WordForm, prepare

_DEFAULT_MAX_TOKENS = 1000  # where a line ends if neither the model nor the caller has a limit


@dataclasses.dataclass(frozen=True)
class ScoredContinuation(ScoredLine):
    """A continuation's own tokens, given its prefix. The end of the line is among them only if it was asked for."""

    prefix_log_prob: float  # of the tokens before those


class _Line(NamedTuple):
    number: int  # from 1
    text: str  # as the user gave it
    tokens: list[int]  # with no end-of-sentence


class LanguageModel(LoadedModel):
    """Scores, samples, parses and embeds raw text. Several models average their probabilities.

    Each line stands alone unless `continuous` is asked for. The methods that are documented here are the public
    interface. The rest serves casctl, and may change.

    Example:
        >>> model = cas_lstm_plugins.load("run")
        >>> [line] = model.score(["the dog runs"])
        >>> line.pieces
        ['the', 'dog', 'runs', '</s>']
        >>> lines = model.generate(["the dog"], samples=3, seed=1)
    """

    def __init__(
        self,
        models: Sequence[Any],
        vocabulary: Vocabulary,
        unit: str,
        closed: bool,
        form: WordForm,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(origin)
        self.models = models
        self._search = Search(models)
        self._vocabulary = vocabulary
        self._unit = unit
        self._closed = closed  # whether unknown tokens have no probability
        self._form = form
        self._limit = min(model.max_length for model in models)

    @functools.cached_property
    def reader(self) -> WordReader:
        prepare_line = functools.partial(self._form.prepare, unit=self._unit)
        return WordReader(self._vocabulary, self._unit, prepare_line, self._limit, self._closed)

    def __getstate__(self) -> dict[str, object]:
        """The reader's cache of words cannot be pickled, so it is made again."""
        return {name: value for name, value in vars(self).items() if name != "reader"}

    def with_text_form(
        self, *, lowercase: bool = False, split_punctuation: bool = False, ptb: bool = False
    ) -> "LanguageModel":
        """The same model, which first brings raw text into the form that its training text came in.

        A model that was preprocessed with `--lowercase` or `--split-punctuation` does that by itself.

        Args:
            lowercase: Lower-case the text.
            split_punctuation: Make punctuation and endings such as "n't" words of their own.
            ptb: Both, and as in Mikolov's Penn Treebank, read each number as N and leave out punctuation.
        """
        form = self._form | WordForm(lowercase=lowercase, split_punctuation=split_punctuation, ptb=ptb)
        return LanguageModel(self.models, self._vocabulary, self._unit, self._closed, form, self._origin)

    def score(
        self,
        lines: Iterable[str],
        *,
        batch_size: int = Decoding.batch_size,
        continuous: bool = False,
        per_word: bool = False,
    ) -> list[ScoredLine] | list[ScoredWords]:
        """The probability of each line, and of each of its tokens or words.

        Args:
            lines: Raw text, usually a sentence each.
            batch_size: Lines at once. It changes speed and memory, not results.
            continuous: Score each line given all lines before it. Only models that carry a state can.
            per_word: Give `ScoredWords`, with the surprisal of each word as it was written, in place of `ScoredLine`.
        """
        decoding = Decoding(batch_size=batch_size)
        checked = self._checked(lines)
        if not per_word:
            return list(itertools.chain.from_iterable(self.score_blocks([checked], decoding, continuous)))
        scorer = WordScorer(self.models, self.reader, decoding.batch_size, continuous)
        return [scored for block in self.reader.read_numbered(chunks(checked)) for scored in scorer(block)]

    def score_continuations(
        self,
        prefixes: Iterable[str],
        continuations: Iterable[str],
        *,
        separator: str = " ",
        end: bool = False,
        batch_size: int = Decoding.batch_size,
    ) -> list[ScoredContinuation]:
        """The probability of each continuation, given that a line starts with its prefix.

        The two are joined and cut into tokens as one text. A token that spans the joint counts for the continuation,
        as do all after it. To compare continuations that may change the prefix's last token, add `prefix_log_prob`.

        Args:
            prefixes: Raw text. "" is the start of a line.
            continuations: One for each prefix.
            separator: Goes between the two, unless one is empty or there is a space already. Give "" to go on within
                a word, to attach punctuation, or for a script without spaces.
            end: Whether the line must end after the continuation.
            batch_size: Lines at once.

        Example:
            >>> runs, run = model.score_continuations(["the dog", "the dog"], ["runs", "run"])
            >>> runs.pieces, runs.log_prob > run.log_prob
            (['runs'], True)
        """
        starts = list(self._checked(prefixes))
        rests = list(self._checked(continuations))
        if len(starts) != len(rests):
            raise UserError(
                f"There are {len(starts)} prefixes and {len(rests)} continuations. Give a prefix for each, as in "
                "[prefix] * len(continuations)."
            )
        texts = [
            start + (separator if start[-1:].strip() and rest[:1].strip() else "") + rest
            for start, rest in zip(starts, rests, strict=True)
        ]
        scorer = TokenScorer(self.models, Decoding(batch_size=batch_size).batch_size)
        lines = list(itertools.chain.from_iterable(self._encoded([texts], warn=True, prompts=not end)))
        alone = itertools.chain.from_iterable(self._encoded([starts], warn=False, prompts=True))
        scores = scorer([line.tokens for line in lines])

        results = []
        for rest, line, prefix, [log_probs] in zip(rests, lines, alone, scores, strict=True):
            token_pairs = zip(prefix.tokens, line.tokens, strict=False)
            given = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], token_pairs)))
            tokens = [*line.tokens, EOS][given : None if end else -1]
            scored = self._scored(rest, tokens, log_probs[given : given + len(tokens)])
            results.append(ScoredContinuation(**vars(scored), prefix_log_prob=math.fsum(log_probs[:given])))
        return results

    def next_token(
        self, prefixes: Iterable[str] = ("",), *, top: int | None = None, batch_size: int = Decoding.batch_size
    ) -> list[dict[str, float]]:
        """For each prefix, the natural log-probability of every token that can come next, the likeliest first.

        Tokens are spelt as in `ScoredLine.pieces`, and "</s>" ends the line. The prefix's own tokens are taken as
        finished: after "the", a subword such as "▁theory" cannot take the place of "▁the".

        Args:
            prefixes: The start of each line, as for `generate`.
            top: Keep only so many tokens.
            batch_size: Prefixes at once.

        Example:
            >>> [likeliest] = model.next_token(["the dog"], top=2)
            >>> list(likeliest)
            ['runs', 'sleeps']
        """
        batch_size = Decoding(batch_size=batch_size).batch_size
        if top is not None and top < 1:
            raise UserError(f"top is {top}; it must be at least 1.")
        pieces = self._vocabulary.pieces
        encoded = self._encoded([self._checked(prefixes)], warn=True, prompts=True)
        lines = [[EOS, *line.tokens] for line in itertools.chain.from_iterable(encoded)]
        device = next(self.models[0].parameters()).device

        def predict_batch(batch: list[int]) -> list[dict[str, float]]:
            tokens = padded([lines[n] for n in batch], device)
            last = [len(lines[n]) - 1 for n in batch]
            logits = [model.decoder.logits(model.decoder(tokens)[range(len(batch)), last]) for model in self.models]
            log_probs = mean_log_probs([each.float().log_softmax(1) for each in logits])
            best = log_probs.topk(min(top or len(pieces), len(pieces)))
            return [
                {pieces[token]: value for token, value in zip(numbers, values, strict=True) if value > -math.inf}
                for numbers, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ]

        return map_batches([len(line) for line in lines], batch_size, predict_batch)

    def generate(self, prompts: Iterable[str] = ("",), **options: Any) -> list[str]:
        """Each prompt with a continuation, to the end of the line.

        Args:
            prompts: The start of each line. The default samples one whole line.
            **options: The fields of `Sampling`, such as `samples`, `temperature`, `top_p` and `seed`.
        """
        blocks = self.generate_blocks([self._checked(prompts)], checked_options(Sampling, options))
        return list(itertools.chain.from_iterable(blocks))

    @with_keywords_of(LMEvalOptions)
    def evaluate(self, options: LMEvalOptions) -> LMMetrics:
        """The perplexity, as `casctl evaluate` gives it. The arguments are those of `LMEvalOptions`.

        Example:
            >>> model.evaluate(split="test").perplexity
            61.3
            >>> model.evaluate(["the dog runs"]).tokens
            4
        """
        return self._evaluate(options, LMMetrics)

    def syntax(
        self,
        *paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        good_column: str | None = None,
        bad_column: str | None = None,
        encoding: str = "utf-8",
        batch_size: int = Decoding.batch_size,
    ) -> SuiteMetrics:
        """The accuracy on test suites: BLiMP, SyntaxGym, Marvin and Linzen, Zorro, or tables of minimal pairs.

        Args:
            *paths: Files or folders, or lists of them.
            good_column: A table's column of good sentences, if it is not called "good" or the like.
            bad_column: That of the bad ones.
            encoding: Of files with no byte-order mark.
            batch_size: Sentences at once.

        Example:
            >>> model.syntax("blimp").phenomena["ellipsis"].items
            2000
        """
        groups = ([path] if isinstance(path, str | os.PathLike) else path for path in paths)
        files = [Path(path) for group in groups for path in group]
        items = all_items(read_suites(files, encoding, PairColumns(good=good_column, bad=bad_column)))
        return self.score_suites(items, batch_size)

    def parse(
        self,
        lines: Iterable[str] = (),
        *,
        gold: str | os.PathLike[str] | None = None,
        layer: int | None = None,
        head: int = 1,
        batch_size: int = Decoding.batch_size,
    ) -> list[str] | ParseMetrics:
        """A bracketed tree over the words of each line, from the actions of a stack.

        Args:
            lines: Raw sentences.
            gold: In place of `lines`, a file of Penn Treebank trees. The result is then the F1 against those.
            layer: The layer whose stack is read. The default is the first that has one.
            head: Which of that layer's stacks, from 1.
            batch_size: Lines at once.

        Example:
            >>> model.parse(["The dog runs."])
            ['(X (X (T The) (T dog)) (T runs.))']
        """
        parser = self.parser(layer, head, batch_size)
        if gold is None:
            return list(itertools.chain.from_iterable(parser.parse_blocks([self._checked(lines)])))
        if lines:
            raise UserError("The sentences to parse are those of the gold trees. Give either lines or gold.")
        return parser.against_gold(list(read_trees(Path(gold))), str(gold))[0]

    def embed(self, lines: Iterable[str], **options: Any) -> Tensor | list[Tensor]:
        """Hidden states as float32 [lines, width] on the CPU, or with `pool="word"`, a list of [words, width].

        Args:
            lines: Raw sentences.
            **options: The fields of `Embedding`, such as `layer`, `pool` and `readings`.
        """
        decoders = [model.decoder for model in self.models]
        return embed_lines(decoders, self.reader, self._checked(lines), checked_options(Embedding, options))

    def score_suites(
        self, items: Sequence[Item], batch_size: int, announce: Announce = lambda stage: None
    ) -> SuiteMetrics:
        batch_size = Decoding(batch_size=batch_size).batch_size
        scorers = TokenScorer(self.models, batch_size), WordScorer(self.models, self.reader, batch_size)
        metrics = score_suites(items, self.reader, *scorers, announce)
        return dataclasses.replace(metrics, warm_start=warm_start(self.models))

    def parser(self, layer: int | None, head: int, batch_size: int) -> Parser:
        return Parser(self.models, self.reader, layer, head, Decoding(batch_size=batch_size).batch_size)

    def _checked(self, lines: Iterable[str]) -> Iterator[str]:
        return checked_lines(lines, any_bytes=self._unit == "byte")

    def _encoded(self, blocks: Iterable[Iterable[str]], warn: bool, prompts: bool = False) -> Iterator[list[_Line]]:
        """Chunks of checked lines. Each block is answered before the next is read."""
        prepare_text = self._form.prepare_prompt if prompts else self._form.prepare
        numbers = itertools.count(1)
        with LineWarnings() as warnings:
            for texts in itertools.chain.from_iterable(map(chunks, blocks)):
                prepared = [prepare_text(text, self._unit) for text in texts]
                encoded = self._vocabulary.encode(prepared)
                lines = [_Line(next(numbers), text, tokens) for text, tokens in zip(texts, encoded, strict=True)]
                for line, prepared_text in zip(lines, prepared, strict=True):
                    self.reader.check(f"Line {line.number}", prepared_text, line.tokens)
                    if warn and UNK in line.tokens:
                        self._warn_of_unknown(line.number, prepared_text, warnings)
                yield lines

    def _warn_of_unknown(self, number: int, prepared: str, warnings: LineWarnings) -> None:
        if listing := ", ".join(map(repr, self._vocabulary.unknown(prepared)[:10])):
            warnings.warn(number, "has text that is not in the vocabulary", f"it reads {listing} as unknown.")

    def stream(self, lines: Iterable[str]) -> Tokens:
        """All lines' tokens end to end, each line with its end-of-sentence."""
        encoded = itertools.chain.from_iterable(self._encoded([lines], warn=False))
        return np.fromiter((token for line in encoded for token in (*line.tokens, EOS)), np.int32)

    def score_blocks(
        self, blocks: Iterable[Iterable[str]], decoding: Decoding, continuous: bool = False, warn: bool = True
    ) -> Iterator[list[ScoredLine]]:
        """`score` for a stream."""
        scorer = TokenScorer(self.models, decoding.batch_size, continuous)
        return (self._score_chunk(lines, scorer) for lines in self._encoded(blocks, warn))

    def _score_chunk(self, lines: list[_Line], scorer: TokenScorer) -> list[ScoredLine]:
        scores = scorer([line.tokens for line in lines])
        scored_lines = zip(lines, scores, strict=True)
        return [self._scored(line.text, [*line.tokens, EOS], log_probs) for line, [log_probs] in scored_lines]

    def _scored(self, text: str, tokens: list[int], log_probs: list[float]) -> ScoredLine:
        return ScoredLine(
            text=text,
            log_prob=math.fsum(log_probs),
            tokens=len(log_probs),
            unknown=tokens.count(UNK),
            pieces=[self._vocabulary.pieces[token] for token in tokens],
            surprisals=[abs(log_prob) / math.log(2) for log_prob in log_probs],
        )

    def generate_blocks(self, blocks: Iterable[Iterable[str]], sampling: Sampling) -> Iterator[list[str]]:
        """`generate` for a stream."""
        seed = sampling.seed_or_fresh()
        with LineWarnings() as warnings:
            for prompts in self._encoded(blocks, warn=True, prompts=True):
                for jobs in chunks(itertools.product(prompts, range(sampling.samples))):
                    # Each sample has its own generator, so that it does not depend on the batch that it is in.
                    generators = [random.Random(f"{seed} {prompt.number} {n}") for prompt, n in jobs]
                    yield self._continue([prompt for prompt, _ in jobs], generators, sampling, warnings)

    def _continue(
        self, prompts: list[_Line], generators: list[random.Random], sampling: Sampling, warnings: LineWarnings
    ) -> list[str]:
        if self._limit == NO_LIMIT and not sampling.max_tokens:
            rooms = [_DEFAULT_MAX_TOKENS] * len(prompts)
            cause = f"reached {_DEFAULT_MAX_TOKENS} new tokens"
            option = "--max-tokens"
        else:
            rooms = [self._limit - 1 - len(prompt.tokens) for prompt in prompts]
            cause = "reached the model's length limit"
            option = "--length-limit"
        limits = [min(room, sampling.max_tokens or room) for room in rooms]

        def sample_batch(batch: list[int]) -> list[list[int]]:
            found = self._search.sample(
                source=None,
                limits=[limits[n] for n in batch],
                generators=[generators[n] for n in batch],
                sampling=sampling,
                prompts=[prompts[n].tokens for n in batch],
            )
            return [hypothesis.tokens for hypothesis in found]

        lengths = [len(prompt.tokens) for prompt in prompts]
        if self._limit != NO_LIMIT:  # memory then grows with the line; few run to the limit, so allow for half of it
            lengths = [length + limit // 2 for length, limit in zip(lengths, limits, strict=True)]
        continuations = self._search.map_batches(lengths, sampling.batch_size, sample_batch)

        texts = []
        for prompt, continuation, room in zip(prompts, continuations, rooms, strict=True):
            if len(continuation) == room:
                warnings.warn(prompt.number, cause, f"it is cut short. {option} raises that.")
            joined = self._form.prepare_prompt(prompt.text, self._unit) + self._vocabulary.surface(continuation)
            texts.append(prepare(joined, self._unit).encode(errors="surrogateescape").decode(errors="replace"))
        return texts


def load_language_model(origin: Origin) -> LanguageModel:
    folders = origin.folders
    models = origin.runtime.build(folders)
    closed = all(folder.config["closed_vocabulary"] for folder in folders)
    manifest = folders[0].manifest
    form = WordForm.from_name(manifest.text_form)
    return LanguageModel(models, folders[0].vocabulary, manifest.unit, closed, form, origin)
