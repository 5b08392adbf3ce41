"""Language models with random weights, for every architecture and unit. Identities must hold of any weights."""

import torch

from cas_lstm_plugins.families.lm.language_model import LanguageModel
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS, Subwords
from cas_lstm_plugins.text.vocabularies.symbols import Symbols
from cas_lstm_plugins.text.vocabularies.units import WordForm

TEXT = ["the dog runs", "the dogs run .", "a cat sees the dog", "the theory runs , and the cats run"]
SMALL = {"embed_dim": 16, "ffn_dim": 16}
MODELS = {
    "transformer": ("stack_transformer_lm_tiny", {**SMALL, "stack": "none"}),
    "superposition": ("stack_transformer_lm_tiny", {**SMALL, "stack": "superposition", "stack_heads": 2}),
    "nondeterministic": ("stack_transformer_lm_tiny", {**SMALL, "stack_layers": "all"}),
    "windowed": ("stack_transformer_lm_tiny", {**SMALL, "stack_window": 4}),
    "stack rnn": ("stack_rnn_lm_cfl", {"hidden_size": 16, "init_range": 1.0}),
    "superposition rnn": ("stack_rnn_lm_cfl", {"hidden_size": 16, "stack": "superposition"}),
    "shortcut rnn": ("stack_rnn_lm_reversal", {"hidden_size": 16, "phase_bias": 0.0}),
    "rns rnn": ("stack_rnn_lm_rns", {"hidden_size": 16, "init_range": 1.0}),
    "stream rnn": ("stack_rnn_lm_stream", {"hidden_size": 16, "stack_window": 5, "init_range": 1.0}),
    "mogrifier": ("mogrifier_lm_tiny", {"hidden_size": 16}),
}
WITH_STACKS = [name for name in MODELS if name not in ("transformer", "mogrifier")]


def vocabulary_of(unit, text=TEXT):
    if unit == "subword":
        return Subwords.train(text, set("".join(text)), len(set("".join(text))) + 12, "bpe")
    return Symbols.learn(text, unit)


def untrained(build, name="nondeterministic", unit="word", text=TEXT, members=1, vocabulary=None, **form):
    arch, options = MODELS[name]
    vocabulary = vocabulary or vocabulary_of(unit, text)
    torch.manual_seed(1)
    models = [build(arch, len(vocabulary.pieces) - SPECIALS, **options).eval() for _ in range(members)]
    return LanguageModel(models, vocabulary, unit, closed=False, form=WordForm(**form))
