"""The result of evaluating a translator."""

from dataclasses import dataclass
from typing import Any

from cas_lstm_plugins.inference.metrics import Metrics, Summary
from cas_lstm_plugins.records import optional


@dataclass(frozen=True, kw_only=True)
class TranslationMetrics(Metrics):
    higher_is_better = ("bleu", "tokenized_bleu", "chrf")

    bleu: float
    chrf: float
    signature: str  # sacreBLEU's, of BLEU
    chrf_signature: str
    length_ratio: float
    sentences: int
    beam: int
    length_penalty: float
    tokenized_bleu: float | None = optional()  # for a protocol that tokenises
    by_sentence: bool | None = optional()  # whether lines were split into sentences; version 0.1.0 split few

    def summary(self, source: str) -> Summary:
        return [
            f"{self.split or source}: {self.sentences:,} sentences, beam {self.beam}",
            f"BLEU {self.bleu:.2f}  {self.signature}",
            f"chrF {self.chrf:.2f}  {self.chrf_signature}",
        ]

    def reported(self) -> list[str]:
        return ["bleu"] if self.tokenized_bleu is None else ["bleu", "tokenized_bleu"]

    def basis(self) -> dict[str, Any]:
        return {"signature": self.signature}

    def signature_of(self, metric: str) -> str | None:
        return f"beam:{self.beam}|{self.signature}" if metric == "bleu" else None
