"""The recurrent translation models."""

from collections.abc import Mapping

from cas_lstm_plugins.architectures.base import SMALL_TRANSLATION, TRANSLATION, WMT, Architecture, Settings


def _sizes(layers: int, embed: int, hidden: int) -> Settings:
    sizes = {"layers": layers, "embed_dim": embed, "hidden_size": hidden}
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


# With fairseq's U(-0.1, 0.1) embeddings, a narrow model saturates its tanh output before the logits are large enough,
# and attention is slow to form. Hence `embed_init` and `embed_scale`, which bring inputs to a deviation of about 0.5.
ARCHITECTURES: Mapping[str, Architecture] = {
    "cas_lstm_tiny": Architecture(
        model="cas_lstm",
        task="translation",
        summary="2+2 layers of 64; trains quickly, for tests and toy data",
        settings={**_sizes(layers=2, embed=64, hidden=64), "embed_init": 0.5, "embed_scale": 2.0, "dropout": 0.1},
        preset={**TRANSLATION, "lr": 0.005, "warmup_updates": 100, "max_tokens": 800},
        epochs=20,
    ),
    "cas_lstm_small": Architecture(
        model="cas_lstm",
        task="translation",
        summary="2+2 layers of 256; for a laptop and tens of thousands of pairs",
        settings={**_sizes(layers=2, embed=256, hidden=256), "embed_init": 0.2, "embed_scale": 4.0, "dropout": 0.3},
        preset={**SMALL_TRANSLATION, "lr": 0.003},
        suits_any_limit=True,
        earlier_presets={1: {**TRANSLATION, "lr": 0.003, "warmup_updates": 400, "max_tokens": 1200}},
        epochs=40,
    ),
    "cas_lstm_iwslt_de_en": Architecture(
        model="cas_lstm",
        task="translation",
        summary="the paper's model: 2+2 layers of 256, one direction, untied",
        settings={
            **_sizes(layers=2, embed=256, hidden=256),
            "encoder_directions": 1,
            "tie_embeddings": "none",
            "recurrent_init": "uniform",
            "dropout": 0.2,
            "encoder_dropout_in": 0.0,
            "encoder_dropout_out": 0.0,
            "decoder_dropout_in": 0.0,
        },
        preset={**TRANSLATION, "lr": 0.002, "warmup_updates": 1000, "max_tokens": 4000},
        epochs=60,
    ),
    "cas_lstm_wmt_en_de": Architecture(
        model="cas_lstm",
        task="translation",
        summary="4+4 layers of 1024; for GPUs and millions of pairs",
        settings={**_sizes(layers=4, embed=1024, hidden=1024), "embed_scale": 8.0, "dropout": 0.2},
        preset={**WMT, "lr": 0.001},
        epochs=30,
        auto_precision="bf16",
    ),
}
