"""The Mogrifier models. The tuned values are those released with the paper's code."""

from collections.abc import Mapping
from typing import NamedTuple

from cas_lstm_plugins.architectures.base import ANY_LIMIT, Architecture, Settings, validating_every

_ADAM: Settings = {
    "criterion": "cas_sequence_loss",
    "optimizer": "cas_adam",
    "adam_betas": "(0.0, 0.999)",
    "lr_scheduler": "fixed",
    "clip_norm": 10.0,
}
_STREAMS: Settings = {"task": "cas_stream_lm", **_ADAM}
_SMALL: Settings = {
    **_STREAMS,
    "lr": 0.003,
    "l2_penalty": 0.00005,
    "batch_size": 32,
    "tokens_per_sample": 35,
    "temperature_tokens": 10_000,
}
_VALIDATIONS_PER_SAVE = 10  # a checkpoint has hundreds of megabytes
_VALID_STREAMS = 64  # as many as an update has, so that validating takes few steps


class _Tuned(NamedTuple):
    """One tuned run. The tables below give these in order."""

    embed_ratio: float
    lr: float
    l2_penalty: float
    input_dropout: float
    inter_layer_dropout: float
    state_dropout: float
    output_dropout: float

    def model_options(self) -> Settings:
        return {name: value for name, value in self._asdict().items() if name not in self.training_options()}

    def training_options(self) -> Settings:
        return {"lr": self.lr, "l2_penalty": self.l2_penalty}


class _Schedule(NamedTuple):
    updates: int
    between_validations: int
    average_patience: int

    def preset(self) -> Settings:
        return {
            **validating_every(self.between_validations, _VALIDATIONS_PER_SAVE),
            "average_patience": self.average_patience,
            "average_after": self.updates * 4 // 5,
        }


def _rounds(rounds: int, rank: int) -> Settings:
    return {"mogrifier_rounds": rounds, "mogrifier_rank": rank, "input_gate": "capped"}


def _dropouts(outer: float, inner: float) -> Settings:
    return {"input_dropout": outer, "inter_layer_dropout": inner, "state_dropout": inner, "output_dropout": outer}


def _published(
    corpus: str, *, model: Settings, batch: Settings, schedule: _Schedule, mogrifier: _Tuned, lstm: _Tuned | None
) -> Architecture:
    """`lstm` is the paper's separately tuned baseline, which `--mogrifier-rounds 0` selects."""
    return Architecture(
        model="mogrifier_lm",
        task="lm",
        summary=f"the paper's model for {corpus}: {model['parameter_budget']} parameters",
        settings={**model, **mogrifier.model_options()},
        preset={
            **_STREAMS,
            "valid_streams": _VALID_STREAMS,
            **batch,
            **schedule.preset(),
            **mogrifier.training_options(),
        },
        epochs=0,
        updates=schedule.updates,
        without_rounds=lstm.model_options() if lstm else {},
        preset_without_rounds=lstm.training_options() if lstm else {},
    )


_WORD_BATCH: Settings = {"batch_size": 64, "tokens_per_sample": 70}
_WORD_SCHEDULE = _Schedule(updates=200_000, between_validations=200, average_patience=50)
_CHARACTER_BATCH: Settings = {"batch_size": 64, "tokens_per_sample": 150}
_CHARACTER_SCHEDULE = _Schedule(updates=100_000, between_validations=200, average_patience=25)
_CHARACTER_MODEL: Settings = {"parameter_budget": "24M", "tie_embeddings": "none"}
_BYTE_MODEL: Settings = {"num_layers": 4, "tie_embeddings": "none"}
_BYTE_BATCH: Settings = {"batch_size": 16, "update_freq": 8, "tokens_per_sample": 500}  # 128 streams
_BYTE_SCHEDULE = _Schedule(updates=40_000, between_validations=400, average_patience=10)
_REVERSE_COPY = _Schedule(updates=20_000, between_validations=200, average_patience=10)

ARCHITECTURES: Mapping[str, Architecture] = {
    "mogrifier_lm_tiny": Architecture(
        model="mogrifier_lm",
        task="lm",
        summary="2 layers of 48; trains quickly, for tests and toy data",
        settings={**_rounds(3, rank=8), "hidden_size": 48, "embed_ratio": 1, **_dropouts(outer=0.1, inner=0.1)},
        preset={**_STREAMS, "lr": 0.01, "batch_size": 8, "tokens_per_sample": 20, "average_patience": 1, "patience": 5},
        epochs=20,
    ),
    "mogrifier_lm_small": Architecture(
        model="mogrifier_lm",
        task="lm",
        summary="2 layers of 256; for a laptop and about a million tokens",
        settings={**_rounds(5, rank=24), "hidden_size": 256, "embed_ratio": 1, **_dropouts(outer=0.25, inner=0.1)},
        preset={**_SMALL, **ANY_LIMIT, **_dropouts(outer=0.35, inner=0.1)},
        suits_any_limit=True,
        decay_tokens=10_000,
        earlier_presets={1: {**_SMALL, "average_patience": 1, "average_after": 3000, "patience": 5}},
        epochs=40,
    ),
    "mogrifier_lm_ptb": _published(
        "the Penn Treebank",
        model={**_rounds(5, rank=84), "parameter_budget": "24M"},
        batch=_WORD_BATCH,
        schedule=_WORD_SCHEDULE,
        mogrifier=_Tuned(1, 2.30e-3, 2.52e-4, 0.729, 0.291, 0.387, 0.716),
        lstm=_Tuned(1, 3.04e-3, 2.49e-4, 0.628, 0.307, 0.369, 0.690),
    ),
    "mogrifier_lm_ptb_char": _published(
        "the Penn Treebank's characters",
        model={**_rounds(4, rank=24), **_CHARACTER_MODEL},
        batch=_CHARACTER_BATCH,
        schedule=_CHARACTER_SCHEDULE,
        mogrifier=_Tuned(1, 3.74e-3, 2.56e-4, 0.279, 0.074, 0.171, 0.235),
        lstm=None,
    ),
    "mogrifier_lm_wikitext2": _published(
        "WikiText-2",
        model={**_rounds(6, rank=48), "parameter_budget": "35M", "softmaxes": 2},
        batch=_WORD_BATCH,
        schedule=_WORD_SCHEDULE,
        mogrifier=_Tuned(0.199, 3.29e-3, 1.90e-4, 0.547, 0.199, 0.221, 0.348),
        lstm=_Tuned(0.353, 3.18e-3, 2.31e-4, 0.609, 0.091, 0.271, 0.349),
    ),
    "mogrifier_lm_mwc_en": _published(
        "English MWC characters",
        model={**_rounds(6, rank=78), **_CHARACTER_MODEL},
        batch=_CHARACTER_BATCH,
        schedule=_CHARACTER_SCHEDULE,
        mogrifier=_Tuned(0.488, 1.43e-3, 0.925e-4, 0.224, 0.088, 0.095, 0.005),
        lstm=_Tuned(0.168, 3.81e-3, 0.078e-4, 0.248, 0.047, 0.047, 0.062),
    ),
    "mogrifier_lm_mwc_fi": _published(
        "Finnish MWC characters",
        model={**_rounds(5, rank=100), **_CHARACTER_MODEL},
        batch=_CHARACTER_BATCH,
        schedule=_CHARACTER_SCHEDULE,
        mogrifier=_Tuned(1, 2.00e-3, 0.961e-4, 0.070, 0.116, 0.176, 0.222),
        lstm=_Tuned(1, 3.87e-3, 0.336e-4, 0.000, 0.037, 0.158, 0.217),
    ),
    "mogrifier_lm_enwik8": _published(
        "enwik8's bytes",
        model={**_rounds(6, rank=79), **_BYTE_MODEL, "parameter_budget": "48M"},
        batch=_BYTE_BATCH,
        schedule=_BYTE_SCHEDULE,
        mogrifier=_Tuned(1, 1.02e-3, 9.93e-4, 0.016, 0.009, 0.044, 0.138),
        lstm=_Tuned(1, 2.52e-3, 0.252e-4, 0.163, 0.120, 0.104, 0.139),
    ),
    "mogrifier_lm_enwik8_96m": _published(
        "enwik8's bytes",
        model={**_rounds(5, rank=61), **_BYTE_MODEL, "parameter_budget": "96M"},
        # These runs added the gradients of two half batches, which is the mean at half the norm and epsilon.
        batch={**_BYTE_BATCH, "clip_norm": 5.0, "adam_eps": 5e-9},
        schedule=_BYTE_SCHEDULE,
        mogrifier=_Tuned(1, 2.25e-3, 0.441e-4, 0.016, 0.138, 0.165, 0.288),
        lstm=_Tuned(1, 1.98e-3, 0.585e-4, 0.123, 0.126, 0.131, 0.249),
    ),
    # The ratios are those of the paper's best models at length 200. It gives no rate, rounds or rank.
    "mogrifier_reverse_copy": Architecture(
        model="mogrifier_seq2seq",
        task="reverse-copy",
        summary="the paper's encoder and decoder for reverse copy: one layer each, 10M parameters",
        settings={
            **_rounds(5, rank=44),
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
