"""The stack transformers and the stack RNN."""

from collections.abc import Mapping

from cas_lstm_plugins.architectures.base import (
    ANY_LIMIT,
    NO_LIMIT,
    SMALL_TRANSLATION,
    TRANSLATION,
    WMT,
    Architecture,
    Settings,
)

BOUND_FLAGS = {"nondeterministic": "--stack-window", "superposition": "--stack-depth"}
LINEAR_TIME_HINT = (
    "A stack's time is cubic in length, unless it is trained with --stack-window 32 (nondeterministic) or "
    "--stack-depth 32 (superposition), which make it linear and raise the limit."
)
# A bounded stack needs no length limit. A transformer keeps one, since its other layers take quadratic time.
_LONG_LINES: Settings = {"length_limit": 16_384}
_ANY_LINES: Settings = {"length_limit": NO_LIMIT}

# The stack attention paper's training. It draws each run's rate from a range; these rates lie within those ranges.
_PAPER: Settings = {
    "optimizer": "cas_adam",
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

# The paper's small uniform weights and low rates are slow to get going, so these weights start as usual.
_SMALL_TRANSFORMER: Settings = {
    "decoder_layers": 3,
    "stack_layers": "2",
    "embed_dim": 128,
    "ffn_dim": 512,
    "attention_heads": 4,
    "stack_states": 2,
    "stack_symbols": 3,
    "init_range": 0.0,
}
_SMALL_TRAINING: Settings = {
    "optimizer": "cas_muon",
    "adam_betas": "(0.9, 0.98)",
    "lr": 0.004,
    "clip_norm": 1.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
}
_SMALL_STACKS = {"nondeterministic": {"stack_value_dim": 10}}


def _europarl(width: int) -> Architecture:
    return Architecture(
        model="stack_transformer",
        task="translation",
        summary=f"the paper's model: 5+5 layers of {width}, with a stack in layer 3 of each",
        settings={"embed_dim": width, "ffn_dim": 4 * width, "init_range": 0.01},
        by_stack={"superposition": {"stack_value_dim": width}, "nondeterministic": {"stack_value_dim": 5}},
        with_bounded_stack=_LONG_LINES,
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


ARCHITECTURES: Mapping[str, Architecture] = {
    "stack_transformer_tiny": Architecture(
        model="stack_transformer",
        task="translation",
        summary="2+2 layers of 64; trains quickly, for tests and toy data",
        settings={**_TINY_TRANSFORMER, "encoder_layers": 2},
        with_bounded_stack=_LONG_LINES,
        preset={**TRANSLATION, "lr": 0.004, "warmup_updates": 100, "max_tokens": 800},
        epochs=20,
    ),
    "stack_transformer_small": Architecture(
        model="stack_transformer",
        task="translation",
        summary="3+3 layers of 128; for a laptop and tens of thousands of pairs",
        settings={**_SMALL_TRANSFORMER, "encoder_layers": 3},
        by_stack=_SMALL_STACKS,
        with_bounded_stack=_LONG_LINES,
        preset={**SMALL_TRANSLATION, **_SMALL_TRAINING, "dropout": 0.2},
        suits_any_limit=True,
        decay_tokens=20_000,
        earlier_presets={1: {**TRANSLATION, "lr": 0.003, "warmup_updates": 200, "max_tokens": 1200}},
        epochs=40,
    ),
    "stack_transformer_base": Architecture(
        model="stack_transformer",
        task="translation",
        summary="transformer-base: 6+6 layers of 512, with a stack in layer 3 of each; for GPUs and millions of pairs",
        settings={"encoder_layers": 6, "decoder_layers": 6, "embed_dim": 512, "ffn_dim": 2048, "init_range": 0.0},
        by_stack=_SMALL_STACKS,
        with_bounded_stack=_LONG_LINES,
        preset={**WMT, "lr": 0.0007},
        epochs=30,
        auto_precision="bf16",
    ),
    **{f"stack_transformer_europarl_{width}": _europarl(width) for width in (160, 240, 360)},
    "stack_transformer_lm_tiny": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="2 layers of 64; trains quickly, for tests and toy data",
        settings=_TINY_TRANSFORMER,
        with_bounded_stack=_LONG_LINES,
        preset={**_SENTENCES, **_PAPER, "sentence_avg": False, "lr": 0.003, "warmup_updates": 50, "max_tokens": 1024},
        epochs=20,
    ),
    "stack_transformer_lm_small": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="3 layers of 128; for a laptop and about a million tokens",
        settings=_SMALL_TRANSFORMER,
        by_stack=_SMALL_STACKS,
        with_bounded_stack=_LONG_LINES,
        preset={
            **_SENTENCES,
            **ANY_LIMIT,
            **_SMALL_TRAINING,
            "criterion": "cas_cross_entropy",
            "dropout": 0.15,
            "embedding_lr_factor": 2,
            "max_tokens": 1024,
            "required_batch_size_multiple": 1,
        },
        suits_any_limit=True,
        decay_tokens=45_000,
        earlier_presets={
            1: {**_SENTENCES, **_PAPER, "sentence_avg": False, "lr": 0.005, "warmup_updates": 100, "max_tokens": 1024}
        },
        epochs=40,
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
        with_bounded_stack=_LONG_LINES,
        preset=_CFL,
        epochs=200,
    ),
    "stack_transformer_lm_ptb": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="the paper's model for the Penn Treebank: 5 layers of 256, with a stack in layer 3",
        settings={"init_range": 0.01},
        by_stack={"superposition": {"stack_value_dim": 511}, "nondeterministic": {"stack_value_dim": 10}},
        with_bounded_stack=_LONG_LINES,
        preset={**_SENTENCES, **_PAPER, "lr": 0.0001, "max_tokens": 512, "validate_interval_updates": 1000},
        epochs=10_000,
    ),
    "stack_transformer_lm_question": Architecture(
        model="stack_transformer_lm",
        task="lm",
        summary="DuSell and Cotterell's model for question formation: 5 layers and 200k parameters",
        settings={"embed_dim": 64, "ffn_dim": 128, "attention_heads": 4, "parameter_budget": "200k"},
        by_stack={"superposition": {"stack_value_dim": 50}, "nondeterministic": {"stack_value_dim": 5}},
        with_bounded_stack=_LONG_LINES,
        preset={
            **_SENTENCES,
            **_PAPER,
            "clip_norm": 10.0,
            "lr": 0.001,
            "max_tokens": 1024,
            "lr_patience": 1,
            "patience": 3,
        },
        epochs=100,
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
        with_bounded_stack=_ANY_LINES,
        preset=_CFL,
        epochs=200,
    ),
    "stack_rnn_lm_rns": Architecture(
        model="stack_rnn_lm",
        task="lm",
        summary="DuSell and Chiang's (2022) RNS-RNN: an LSTM of 20 that drives a stack of symbols",
        settings={"hidden_size": 20, "stack_states": 2, "symbols_only": True},
        by_grammar=_CFL_STATES,
        with_bounded_stack=_ANY_LINES,
        preset={**_CFL, "lr": 0.005},
        epochs=200,
    ),
    "stack_rnn_lm_reversal": Architecture(
        model="stack_rnn_lm",
        task="lm",
        summary="a small LSTM with shortcuts to and from its stack, which starts out pushing and then popping",
        settings={
            "hidden_size": 20,
            "stack_states": 2,
            "stack_value_dim": 5,
            "init_range": 0.5,
            "shortcut_gain": 30.0,
            "phase_bias": 8.0,
        },
        by_grammar={grammar: {"stack_states": 3} for grammar in ("marked-reversal", "padded-reversal")},
        with_bounded_stack=_ANY_LINES,
        preset={**_CFL, "lr": 0.003, "lr_shrink": 0.5, "lr_patience": 0, "patience": 3},
        epochs=10,
    ),
    "stack_rnn_lm_stream": Architecture(
        model="stack_rnn_lm",
        task="lm",
        summary="an LSTM of 256 that drives a bounded stack along a continuous stream",
        settings={"carry_state": True, "hidden_size": 256, "stack_states": 2, **_ANY_LINES},
        by_stack={
            "superposition": {"stack_depth": 35, "stack_value_dim": 10},
            "nondeterministic": {"stack_window": 35, "stack_value_dim": 5},
        },
        preset={
            "task": "cas_stream_lm",
            "criterion": "cross_entropy",
            **_PAPER,
            "sentence_avg": False,
            "lr": 0.003,
            "batch_size": 32,
            "tokens_per_sample": 35,
        },
        epochs=100,
    ),
}
