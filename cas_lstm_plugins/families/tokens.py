"""A line as the tokens that a model reads, with the names under which a picture shows them."""

from dataclasses import dataclass

from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.vocabularies.subwords import UNK
from cas_lstm_plugins.text.vocabularies.symbols import Symbols, cut


@dataclass(frozen=True)
class Line:
    tokens: list[int]
    names: list[str]
    was_cut: bool


class LineReader:
    def __init__(self, folder: ModelFolder, max_tokens: int) -> None:
        length_limit = folder.config.get("length_limit")  # with the end-of-sentence
        self.max_tokens = min(max_tokens, length_limit - 1) if length_limit else max_tokens
        self._vocabulary = folder.vocabulary
        self._prepare = family_of(folder.manifest).line_preparer(folder.manifest)
        self._is_byte = folder.manifest.unit == "byte"

    def name(self, token: int) -> str:
        piece = self._vocabulary.pieces[token]
        return chr(int(piece[1:-1], 16)) if self._is_byte and "<0x21>" <= piece <= "<0x7E>" else piece

    def from_tokens(self, tokens: list[int]) -> Line:
        kept = tokens[: self.max_tokens]
        return Line(kept, [self.name(token) for token in kept], len(kept) < len(tokens))

    def from_text(self, text: str, side: int) -> Line:
        """Side 0 is the source. An unknown word keeps its spelling, and is marked."""
        prepared = self._prepare(text, side)
        line = self.from_tokens(self._vocabulary.encode([prepared])[0])
        if not isinstance(self._vocabulary, Symbols):
            return line
        written = zip(line.names, line.tokens, cut(prepared, self._vocabulary.unit), strict=False)
        names = [f"{word} (?)" if token == UNK and word != name else name for name, token, word in written]
        return Line(line.tokens, names, line.was_cut)
