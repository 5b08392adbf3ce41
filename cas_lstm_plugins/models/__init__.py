"""Whole models in plain torch. `base` has what they share, and `config` says how they declare their options."""

from cas_lstm_plugins.models.base import Model
from cas_lstm_plugins.models.cas_lstm import CASLSTMTranslator
from cas_lstm_plugins.models.classifier import SentenceClassifier
from cas_lstm_plugins.models.mogrifier import MogrifierLM, MogrifierSeq2Seq
from cas_lstm_plugins.models.stack_rnn import StackRNN
from cas_lstm_plugins.models.stack_transformer import StackTransformer, StackTransformerLM

# By the name that an `Architecture` gives, which is also the one that fairseq knows.
MODELS: dict[str, type[Model]] = {
    "cas_lstm": CASLSTMTranslator,
    "cas_classifier": SentenceClassifier,
    "mogrifier_lm": MogrifierLM,
    "mogrifier_seq2seq": MogrifierSeq2Seq,
    "stack_rnn_lm": StackRNN,
    "stack_transformer": StackTransformer,
    "stack_transformer_lm": StackTransformerLM,
}
