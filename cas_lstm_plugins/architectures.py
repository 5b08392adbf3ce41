"""The named architectures and their training presets, as plain data that needs neither torch nor fairseq."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cas_lstm_plugins.errors import unknown_choice

Settings = Mapping[str, str | int | float | bool]


@dataclass(frozen=True)
class Architecture:
    """Keys of `settings` and `preset` are fairseq's options, with underscores."""

    model: str  # the registered model that it configures
    task: str  # the kind of data folder that it trains on
    summary: str
    settings: Settings  # model options; stock fairseq applies these too
    preset: Settings  # training options, which fairseq gives an architecture no way to set
    epochs: int  # where training ends if no limit is given and it has not stopped early
    by_stack: Mapping[str, Settings] = field(default_factory=dict)  # model options that follow --stack
    by_grammar: Mapping[str, Settings] = field(default_factory=dict)  # what casctl adds for a context-free task

    def settings_for(self, stack: str | None = None) -> Settings:
        return {**self.settings, **self.by_stack.get(stack or "nondeterministic", {})}


def _sizes(layers: int, embed: int, hidden: int) -> Settings:
    sizes = {"layers": layers, "embed_dim": embed, "hidden_size": hidden}
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


_TRANSLATION: Settings = {
    "task": "cas_translation",
    "criterion": "label_smoothed_cross_entropy",
    "label_smoothing": 0.1,
    "optimizer": "adam",
    "adam_betas": "(0.9, 0.98)",
    "lr_scheduler": "inverse_sqrt",
    "clip_norm": 1.0,
    "patience": 5,
}

# The stack attention paper's training. It draws each run's rate from a range; these rates lie within those ranges.
_PAPER: Settings = {
    "optimizer": "adam",
    "clip_norm": 5.0,
    "sentence_avg": True,
    "lr_scheduler": "cas_plateau",
    "lr_shrink": 0.5,
    "lr_patience": 2,
    "patience": 4,
    "required_batch_size_multiple": 1,
}
_SENTENCES: Settings = {"task": "cas_sentence_lm", "criterion": "cross_entropy"}
_CFL: Settings = {
    **_SENTENCES,
    **_PAPER,
    "lr": 0.002,
    "batch_size": 10,
    "max_tokens": 1024,  # never binds at the paper's lengths; keeps a long line from padding nine others
    "lr_shrink": 0.9,
    "lr_patience": 5,
    "patience": 10,
}
_CFL_STATES = {grammar: {"stack_states": 3} for grammar in ("padded-reversal", "hardest-cfl")}
_TINY_TRANSFORMER: Settings = {
    "decoder_layers": 2,
    "stack_layers": "2",
    "embed_dim": 64,
    "ffn_dim": 128,
    "attention_heads": 4,
    "stack_states": 2,
    "stack_symbols": 2,
    "init_range": 0.0,
}


def _europarl(width: int) -> Architecture:
    return Architecture(
        model="stack_transformer",
        task="translation",
        summary=f"the paper's model: 5+5 layers of {width}, with a stack in layer 3 of each",
        settings={"embed_dim": width, "ffn_dim": 4 * width, "init_range": 0.01},
        by_stack={"superposition": {"stack_value_dim": width}, "nondeterministic": {"stack_value_dim": 5}},
        preset={
            "task": "cas_translation",
            "criterion": "label_smoothed_cross_entropy",
            "label_smoothing": 0.1,
            **_PAPER,
            "lr": 0.0005,
            "max_tokens": 2048,
            "validate_interval_updates": 800,
            "best_checkpoint_metric": "nll_loss",
        },
        epochs=100,
    )


# With fairseq's U(-0.1, 0.1) embeddings, a narrow model saturates its tanh output before the logits are large enough,
# and attention is slow to form. Hence `embed_init` and `embed_scale`, which bring inputs to a deviation of about 0.5.
ARCHITECTURES: Mapping[str, Architecture] = {
    "cas_lstm_tiny": Architecture(
        model="cas_lstm",
        task="translation",
        summary="2+2 layers of 64; trains in seconds, for tests and toy data",
        settings={**_sizes(2, 64, 64), "embed_init": 0.5, "embed_scale": 2.0, "dropout": 0.1},
        preset={**_TRANSLATION, "lr": 0.005, "warmup_updates": 100, "max_tokens": 800},
        epochs=20,
    ),
    "cas_lstm_small": Architecture(
        model="cas_lstm",
        task="translation",
        summary="2+2 layers of 256; for a laptop and tens of thousands of pairs",
        settings={**_sizes(2, 256, 256), "embed_init": 0.2, "embed_scale": 4.0, "dropout": 0.3},
        preset={**_TRANSLATION, "lr": 0.003, "warmup_updates": 400, "max_tokens": 1200},
        epochs=40,
    ),
    "cas_lstm_iwslt_de_en": Architecture(
        model="cas_lstm",
        task="translation",
        summary="the paper's model: 2+2 layers of 256, one direction, untied",
        settings={
            **_sizes(2, 256, 256),
            "encoder_directions": 1,
            "tie_embeddings": "none",
            "recurrent_init": "uniform",
            "dropout": 0.2,
            "encoder_dropout_in": 0.0,
            "encoder_dropout_out": 0.0,
            "decoder_dropout_in": 0.0,
        },
        preset={**_TRANSLATION, "lr": 0.002, "warmup_updates": 1000, "max_tokens": 4000},
        epochs=60,
    ),
    "cas_lstm_wmt_en_de": Architecture(
        model="cas_lstm",
        task="translation",
        summary="4+4 layers of 1024; for GPUs and millions of pairs",
        settings={**_sizes(4, 1024, 1024), "embed_scale": 8.0, "dropout": 0.2},
        preset={
            **_TRANSLATION,
            "lr": 0.001,
            "warmup_updates": 4000,
            "max_tokens": 4000,
            "update_freq": 8,
            "save_interval_updates": 2000,
            "patience": 10,
        },
        epochs=30,
    ),
    "stack_transformer_tiny": Architecture(
        model="stack_transformer",
        task="translation",
        summary="2+2 layers of 64; trains in seconds, for tests and toy data",
        settings={**_TINY_TRANSFORMER, "encoder_layers": 2},
        preset={**_TRANSLATION, "lr": 0.004, "warmup_updates": 100, "max_tokens": 800},
        epochs=20,
    ),
    **{f"stack_transformer_europarl_{width}": _europarl(width) for width in (160, 240, 360)},
    "stack_transformer_lm_tiny": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="2 layers of 64; trains in seconds, for tests and toy data",
        settings=_TINY_TRANSFORMER,
        preset={**_SENTENCES, **_PAPER, "sentence_avg": False, "lr": 0.003, "warmup_updates": 50, "max_tokens": 1024},
        epochs=20,
    ),
    "stack_transformer_lm_cfl": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="the paper's model for context-free tasks: 5 layers of 28 or 32, with a stack in layer 3",
        settings={"embed_dim": 32, "ffn_dim": 64, "attention_heads": 4, "tie_embeddings": "none", "stack_states": 2},
        by_stack={
            "superposition": {"stack_value_dim": 32},
            "nondeterministic": {"embed_dim": 28, "ffn_dim": 56, "stack_value_dim": 5},
        },
        by_grammar=_CFL_STATES,
        preset=_CFL,
        epochs=200,
    ),
    "stack_transformer_lm_ptb": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="the paper's model for the Penn Treebank: 5 layers of 256, with a stack in layer 3",
        settings={"init_range": 0.01},
        by_stack={"superposition": {"stack_value_dim": 511}, "nondeterministic": {"stack_value_dim": 10}},
        preset={**_SENTENCES, **_PAPER, "lr": 0.0001, "max_tokens": 512, "validate_interval_updates": 1000},
        epochs=10_000,
    ),
    "stack_rnn_lm_cfl": Architecture(
        model="stack_rnn_lm",
        task="lm",
        summary="the paper's recurrent baselines for context-free tasks: an LSTM that drives a stack",
        settings={"stack_states": 2},
        by_stack={
            "none": {"hidden_size": 100},
            "superposition": {"hidden_size": 93, "stack_value_dim": 10},
            "nondeterministic": {"hidden_size": 64, "stack_value_dim": 5},
        },
        by_grammar=_CFL_STATES,
        preset=_CFL,
        epochs=200,
    ),
}


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown_choice("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]
