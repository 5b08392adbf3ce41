"""The Mogrifier models. The tuned values are those released with the paper's code."""

from collections.abc import Mapping
from typing import NamedTuple

from cas_lstm_plugins.architectures.base import Architecture, Settings, validating_every

_ADAM: Settings = {
    "criterion": "cas_sequence_loss",
    "optimizer": "adam",
    "adam_betas": "(0.0, 0.999)",
    "lr_scheduler": "fixed",
    "clip_norm": 10.0,
}
_STREAMS: Settings = {"task": "cas_stream_lm", **_ADAM}


class _Tuned(NamedTuple):
    embed_ratio: float
    lr: float
    l2_penalty: float
    input_dropout: float
    inter_layer_dropout: float
    state_dropout: float
    output_dropout: float

    def model(self) -> Settings:
        return {name: value for name, value in self._asdict().items() if name not in self.training()}

    def training(self) -> Settings:
        return {"lr": self.lr, "l2_penalty": self.l2_penalty}


class _Schedule(NamedTuple):
    updates: int
    between_validations: int
    wait: int

    def preset(self) -> Settings:
        return {
            **validating_every(self.between_validations),
            "average_patience": self.wait,
            "average_after": self.updates * 4 // 5,
        }


def _rounds(rounds: int, rank: int) -> Settings:
    return {"mogrifier_rounds": rounds, "mogrifier_rank": rank, "input_gate": "capped"}


def _published(
    corpus: str, model: Settings, batch: Settings, schedule: _Schedule, mogrifier: _Tuned, lstm: _Tuned | None
) -> Architecture:
    return Architecture(
        model="mogrifier_lm",
        task="lm",
        summary=f"the paper's model for {corpus}: {model['parameter_budget']} parameters",
        settings={**model, **mogrifier.model()},
        preset={**_STREAMS, **batch, **schedule.preset(), **mogrifier.training()},
        epochs=0,
        updates=schedule.updates,
        without_rounds=lstm.model() if lstm else {},
        preset_without_rounds=lstm.training() if lstm else {},
    )


_WORDS = ({"batch_size": 64, "tokens_per_sample": 70}, _Schedule(200_000, 200, 50))
_CHARACTERS = ({"batch_size": 64, "tokens_per_sample": 150}, _Schedule(100_000, 200, 25))
_CHARACTER_MODEL: Settings = {"parameter_budget": "24M", "tie_embeddings": "none"}
_BYTE_MODEL: Settings = {"num_layers": 4, "tie_embeddings": "none"}
_BYTE_BATCH: Settings = {"batch_size": 16, "update_freq": 8, "tokens_per_sample": 500}  # 128 streams
_BYTE_SCHEDULE = _Schedule(40_000, 400, 10)
_REVERSE_COPY = _Schedule(20_000, 200, 10)

ARCHITECTURES: Mapping[str, Architecture] = {
    "mogrifier_lm_tiny": Architecture(
        model="mogrifier_lm",
        task="lm",
        summary="2 layers of 48; trains quickly, for tests and toy data",
        settings={**_rounds(3, 8), "hidden_size": 48, **_Tuned(1, 0, 0, 0.1, 0.1, 0.1, 0.1).model()},
        preset={**_STREAMS, "lr": 0.01, "batch_size": 8, "tokens_per_sample": 20, "average_patience": 1, "patience": 5},
        epochs=20,
    ),
    "mogrifier_lm_small": Architecture(
        model="mogrifier_lm",
        task="lm",
        summary="2 layers of 256; for a laptop and about a million tokens",
        settings={**_rounds(5, 24), "hidden_size": 256, **_Tuned(1, 0, 0, 0.25, 0.1, 0.1, 0.25).model()},
        preset={
            **_STREAMS,
            "lr": 0.003,
            "l2_penalty": 0.00005,
            "batch_size": 32,
            "tokens_per_sample": 35,
            "temperature_tokens": 10_000,
            "average_patience": 1,
            "average_after": 3000,
            "patience": 5,
        },
        epochs=40,
    ),
    "mogrifier_lm_ptb": _published(
        "the Penn Treebank",
        {**_rounds(5, 84), "parameter_budget": "24M"},
        *_WORDS,
        _Tuned(1, 2.30e-3, 2.52e-4, 0.729, 0.291, 0.387, 0.716),
        _Tuned(1, 3.04e-3, 2.49e-4, 0.628, 0.307, 0.369, 0.690),
    ),
    "mogrifier_lm_ptb_char": _published(
        "the Penn Treebank's characters",
        {**_rounds(4, 24), **_CHARACTER_MODEL},
        *_CHARACTERS,
        _Tuned(1, 3.74e-3, 2.56e-4, 0.279, 0.074, 0.171, 0.235),
        None,
    ),
    "mogrifier_lm_wikitext2": _published(
        "WikiText-2",
        {**_rounds(6, 48), "parameter_budget": "35M", "softmaxes": 2},
        *_WORDS,
        _Tuned(0.199, 3.29e-3, 1.90e-4, 0.547, 0.199, 0.221, 0.348),
        _Tuned(0.353, 3.18e-3, 2.31e-4, 0.609, 0.091, 0.271, 0.349),
    ),
    "mogrifier_lm_mwc_en": _published(
        "English MWC characters",
        {**_rounds(6, 78), **_CHARACTER_MODEL},
        *_CHARACTERS,
        _Tuned(0.488, 1.43e-3, 0.925e-4, 0.224, 0.088, 0.095, 0.005),
        _Tuned(0.168, 3.81e-3, 0.078e-4, 0.248, 0.047, 0.047, 0.062),
    ),
    "mogrifier_lm_mwc_fi": _published(
        "Finnish MWC characters",
        {**_rounds(5, 100), **_CHARACTER_MODEL},
        *_CHARACTERS,
        _Tuned(1, 2.00e-3, 0.961e-4, 0.070, 0.116, 0.176, 0.222),
        _Tuned(1, 3.87e-3, 0.336e-4, 0.000, 0.037, 0.158, 0.217),
    ),
    "mogrifier_lm_enwik8": _published(
        "enwik8's bytes",
        {**_rounds(6, 79), **_BYTE_MODEL, "parameter_budget": "48M"},
        _BYTE_BATCH,
        _BYTE_SCHEDULE,
        _Tuned(1, 1.02e-3, 9.93e-4, 0.016, 0.009, 0.044, 0.138),
        _Tuned(1, 2.52e-3, 0.252e-4, 0.163, 0.120, 0.104, 0.139),
    ),
    "mogrifier_lm_enwik8_96m": _published(
        "enwik8's bytes",
        {**_rounds(5, 61), **_BYTE_MODEL, "parameter_budget": "96M"},
        # These runs added the gradients of two half batches, which is the mean at half the norm and epsilon.
        {**_BYTE_BATCH, "clip_norm": 5.0, "adam_eps": 5e-9},
        _BYTE_SCHEDULE,
        _Tuned(1, 2.25e-3, 0.441e-4, 0.016, 0.138, 0.165, 0.288),
        _Tuned(1, 1.98e-3, 0.585e-4, 0.123, 0.126, 0.131, 0.249),
    ),
    # The ratios are those of the paper's best models at length 200. It gives no rate, rounds or rank.
    "mogrifier_reverse_copy": Architecture(
        model="mogrifier_seq2seq",
        task="reverse-copy",
        summary="the paper's encoder and decoder for reverse copy: one layer each, 10M parameters",
        settings={
            **_rounds(5, 44),
            "num_layers": 1,
            "parameter_budget": "10M",
            "embed_ratio": 0.188,
            "tie_embeddings": "none",
        },
        preset={"task": "cas_reverse_copy", **_ADAM, "lr": 0.002, "batch_size": 64, **_REVERSE_COPY.preset()},
        epochs=0,
        updates=_REVERSE_COPY.updates,
        without_rounds={"embed_ratio": 0.624},
    ),
}
