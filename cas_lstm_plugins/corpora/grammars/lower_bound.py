"""The least cross-entropy that a model can expect on a context-free task, which is that of its true distribution."""

import functools
import math
from collections.abc import Sequence

from cas_lstm_plugins.corpora.grammars.cfl import Language, find_language
from cas_lstm_plugins.corpora.grammars.files import parse_grammar
from cas_lstm_plugins.errors import UserError


@functools.lru_cache(maxsize=1)  # the runs of a sweep share their grammar and their text
def _true_log_probs(language: Language, strings: tuple[str, ...]) -> list[float]:
    return language.log_probs(strings)


@functools.lru_cache(maxsize=1)
def _custom_language(rules: tuple[str, ...]) -> Language:
    return Language(parse_grammar(rules, "The grammar in manifest.json"))


class LowerBound:
    """Of `strings` from a built-in `grammar`, or from any `rules`, whose lengths were drawn evenly from `span`."""

    def __init__(
        self,
        strings: Sequence[str],
        *,
        grammar: str,
        rules: Sequence[str] | None,
        span: Sequence[int] | None,
        source: str,
    ) -> None:
        language = _custom_language(tuple(rules)) if rules else find_language(grammar)
        self.lengths = [len(language.tokens(string)) for string in strings]
        self.log_probs = _true_log_probs(language, tuple(strings))  # of each string, given its length
        if -math.inf in self.log_probs:
            line = self.log_probs.index(-math.inf) + 1
            raise UserError(
                f"{source}, line {line}: the {grammar} grammar cannot give this string, so "
                "there is no lower bound. Remove it, or use `casctl score`."
            )
        shortest, longest = span or (min(self.lengths), max(self.lengths))
        cost_of_lengths = len(strings) * math.log(len(language.lengths(shortest, longest)))
        self.tokens = sum(self.lengths) + len(strings)  # each string's end is predicted too
        self.cross_entropy = (cost_of_lengths - math.fsum(self.log_probs)) / self.tokens
