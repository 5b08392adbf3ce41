"""The options of `embed`."""

from dataclasses import dataclass

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.inference.decoding import Decoding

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
