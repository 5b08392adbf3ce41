"""Hidden states and stack readings, as vectors for words or for lines. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cas_lstm_plugins.analysis.words import WordLine, WordReader
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.vocabularies.subwords import EOS

if TYPE_CHECKING:
    from torch import Tensor

    from cas_lstm_plugins.analysis.probing import Probe, StackTrace

BY_WORD = "word"
POOLS = ("mean", "max", "last", BY_WORD)
WORD_POOLS = ("last", "first", "mean")


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """Which vectors `embed` gives.

    Attributes:
        layer: 0 is the embeddings, 1 the first layer, and -1 the last. The default is the last, or with `readings` the
            first that has a stack.
        pool: "mean", "max" or "last" makes one vector of a line's tokens, and "word" gives one for each word. The
            default is "mean". For a classifier with no `layer`, it is the vector that the model classifies.
        word_pool: Which of a word's tokens stand for it: "last", "first", or the "mean" of all.
        readings: Give what the layer's stack reads, in place of its hidden states.
        batch_size: Lines at once. It changes speed and memory, not results.
    """

    layer: int | None = None
    pool: str | None = None
    word_pool: str = "last"
    readings: bool = False
    batch_size: int = Decoding.batch_size

    def __post_init__(self) -> None:
        Decoding(batch_size=self.batch_size)  # checks it
        if self.pool not in (None, *POOLS):
            raise unknown_choice("pool", str(self.pool), POOLS)
        if self.word_pool not in WORD_POOLS:
            raise unknown_choice("word pool", self.word_pool, WORD_POOLS)
        if self.word_pool != Embedding.word_pool and self.pool != BY_WORD:
            raise UserError("--word-pool is for a vector for each word. Add --pool word, or leave it out.")


_POOLS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def probe_lines(reader: Any, lines: Sequence[WordLine], prefix: Sequence[int] = ()) -> Probe:
    """Run an encoder or a decoder on a batch. A blank line gets a stand-in token, whose states mean nothing."""
    from cas_lstm_plugins.analysis.probing import probe
    from cas_lstm_plugins.inference.batching import inference, padded

    weight = next(reader.parameters())
    tokens = padded([[*prefix, *(line.tokens or [EOS])] for line in lines], weight.device)
    with inference(weight, tokens.numel()):
        return probe(reader, tokens)


def _layer_number(probed: Probe, layer: int) -> int:
    last = len(probed.layers) - 1
    if not -last - 1 <= layer <= last:
        raise UserError(f"The model has no layer {layer}. Give 0 for its embeddings, or 1 to {last}.")
    return layer % (last + 1)


def choose_stack(probed: Probe, layer: int | None) -> StackTrace:
    """The stacks of a layer, or of the first that has any."""
    if not probed.stacks:
        raise UserError("This model has no stack. Train a stack_transformer or a stack_rnn architecture with one.")
    number = min(probed.stacks) if layer is None else _layer_number(probed, layer)
    if number not in probed.stacks:
        raise UserError(f"Layer {layer} has no stack. Give --layer {' or '.join(map(str, probed.stacks))}.")
    return probed.stacks[number]


def _chosen_states(probed: Probe, options: Embedding) -> Tensor:
    if options.readings:
        return choose_stack(probed, options.layer).readings
    return probed.layers[_layer_number(probed, -1 if options.layer is None else options.layer)]


def _pooled(rows: Tensor, pool: str) -> Tensor:
    """[tokens, d] -> [d], which is zeros if there is no token."""
    return _POOLS[pool](rows).clone() if len(rows) else rows.new_zeros(rows.size(1))  # a view would keep its batch


def _vectors_of(line: WordLine, states: Tensor, options: Embedding) -> Tensor:
    """states [T, d] -> [words, d] or [d]."""
    import torch

    if options.pool != BY_WORD:
        return _pooled(states[: len(line.tokens)], options.pool or "mean")
    by_word = [_pooled(states[start:end], options.word_pool) for start, end in line.spans()]
    return torch.stack(by_word) if by_word else states.new_zeros(0, states.size(1))


def embed_lines(
    readers: Sequence[Any],
    word_reader: WordReader,
    texts: Iterable[str],
    options: Embedding,
    prefix: Sequence[int] = (),
) -> Tensor | list[Tensor]:
    """float32 [lines, d] on the CPU, or by word, a list of [words, d]. The models' vectors are side by side.

    Args:
        readers: For each model, its encoder, or its decoder if it has no other part.
        word_reader: Turns raw lines into those models' tokens.
        texts: Raw lines.
        options: Which vectors to give.
        prefix: Tokens that are read before each line and give no vectors, such as a tag.
    """
    import torch

    from cas_lstm_plugins.inference.batching import map_batches

    def states_of(lines: Sequence[WordLine]) -> Tensor:
        by_model = [_chosen_states(probe_lines(reader, lines, prefix), options) for reader in readers]
        return torch.cat(by_model, dim=2)[:, len(prefix) :].float().cpu()

    def embed_chunk(lines: list[WordLine]) -> list[Tensor]:
        def embed_batch(batch: list[int]) -> list[Tensor]:
            states = states_of([lines[n] for n in batch])
            return [_vectors_of(lines[n], row, options) for n, row in zip(batch, states, strict=True)]

        return map_batches([len(line.tokens) for line in lines], options.batch_size, embed_batch)

    with torch.no_grad():
        width = states_of(word_reader.read([""], ["A blank line"])).size(2)  # which also checks the options
    vectors = [vector for lines in word_reader.read_numbered(chunks(texts)) for vector in embed_chunk(lines)]
    if options.pool == BY_WORD:
        return vectors
    return torch.stack(vectors) if vectors else torch.empty(0, width)
