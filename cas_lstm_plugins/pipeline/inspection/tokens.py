"""A line as the tokens that a model reads, with the names under which a picture shows them."""

from collections.abc import Callable
from dataclasses import dataclass

from cas_lstm_plugins.corpora.subwords import UNK
from cas_lstm_plugins.corpora.symbols import Symbols, cut
from cas_lstm_plugins.corpora.units import prepare
from cas_lstm_plugins.pipeline.model_folder import ModelFolder


@dataclass(frozen=True)
class Line:
    tokens: list[int]
    names: list[str]
    was_cut: bool


def _preparation(folder: ModelFolder) -> Callable[[str, int], str]:
    if folder.manifest["task"] == "translation":
        return folder.text_form.prepare
    if folder.manifest["task"] == "classification":
        tokenizer = folder.tokenizer
        return lambda text, side: tokenizer(text)
    return lambda text, side: prepare(text, folder.manifest["unit"])


class LineReader:
    def __init__(self, folder: ModelFolder, most_tokens: int) -> None:
        self.most = min(most_tokens, folder.config.get("length_limit", most_tokens + 1) - 1)
        self._vocabulary, self._prepare = folder.vocabulary, _preparation(folder)
        self._is_byte = folder.manifest.get("unit") == "byte"

    def name(self, token: int) -> str:
        piece = self._vocabulary.pieces[token]
        return chr(int(piece[1:-1], 16)) if self._is_byte and "<0x21>" <= piece <= "<0x7E>" else piece

    def from_tokens(self, tokens: list[int]) -> Line:
        kept = tokens[: self.most]
        return Line(kept, [self.name(token) for token in kept], len(kept) < len(tokens))

    def from_text(self, text: str, side: int) -> Line:
        """Side 0 is the source. An unknown word keeps its spelling, and is marked."""
        prepared = self._prepare(text, side)
        line = self.from_tokens(self._vocabulary.encode([prepared])[0])
        if not isinstance(self._vocabulary, Symbols):
            return line
        written = zip(line.names, line.tokens, cut(prepared, self._vocabulary.unit), strict=False)
        names = [f"{own} (?)" if token == UNK and own != name else name for name, token, own in written]
        return Line(line.tokens, names, line.was_cut)
