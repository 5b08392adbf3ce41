"""The options of the recurrent translation model."""

from dataclasses import dataclass, field, fields
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.nn.layer import check_lambda
from cas_lstm_plugins.nn.stack import CELLS


def _option(default: Any, text: str, *choices: object) -> Any:
    listing = f" ({'|'.join(map(str, choices))})" if choices else ""
    return field(default=default, metadata={"help": text + listing, "choices": choices})


# fairseq reads `Optional[...]` but not `... | None`, and cannot switch off a flag that an architecture switches on.
# ruff: noqa: UP045
@dataclass
class CASLSTMConfig(FairseqDataclass):
    encoder_cell: str = _option("cas", "the encoder's upper layers", *CELLS)
    decoder_cell: str = _option("cas", "the decoder's upper layers", *CELLS)
    cas_lambda: str = _option("0.5", "the lower cell's share: a number from 0 to 1, trainable, none or peephole")
    residual: bool = _option(False, "add each upper layer's input to its output")
    state_handoff: str = _option("both", "which final encoder states start the decoder", "both", "hidden", "none")
    encoder_layers: int = _option(2, "encoder layers")
    encoder_embed_dim: int = _option(256, "width of the source embeddings")
    encoder_hidden_size: int = _option(256, "encoder units in each direction")
    encoder_directions: int = _option(2, "2 also reads the source backwards", 1, 2)
    decoder_layers: int = _option(2, "decoder layers")
    decoder_embed_dim: int = _option(256, "width of the target embeddings")
    decoder_hidden_size: int = _option(256, "decoder units")
    tie_embeddings: str = _option(
        "auto", "auto ties all if dictionaries and widths allow, else the decoder's", "auto", "all", "decoder", "none"
    )
    embed_init: float = _option(0.1, "embeddings and output weights start uniform between minus this and this")
    embed_scale: float = _option(1.0, "multiplies embeddings where they are inputs")
    recurrent_init: str = _option("orthogonal", "the paper's, or U(-0.1, 0.1) as in fairseq", "orthogonal", "uniform")
    dropout: float = _option(0.1, "the default of the four rates below")
    encoder_dropout_in: Optional[float] = _option(None, "dropout on source embeddings")
    encoder_dropout_out: Optional[float] = _option(None, "dropout on each encoder layer's output")
    decoder_dropout_in: Optional[float] = _option(None, "dropout on target embeddings")
    decoder_dropout_out: Optional[float] = _option(None, "dropout between decoder layers and on the attention output")

    @classmethod
    def checked(cls, source: Any) -> "CASLSTMConfig":
        """The options in a namespace or stored config. Any that it lacks take their defaults."""
        config = cls.from_namespace(source)
        for option in fields(cls):
            value, flag = getattr(config, option.name), "--" + option.name.replace("_", "-")
            choices = option.metadata.get("choices")
            if choices and value not in choices:
                raise unknown_choice(flag, str(value), map(str, choices))
            if option.type is int and value < 1:
                raise UserError(f"{flag} is {value}; it must be at least 1.")
            if "dropout" in option.name and value is not None and not 0 <= value < 1:
                raise UserError(f"{flag} is {value}; it must be at least 0 and below 1.")
        if not (config.embed_init > 0 and config.embed_scale > 0):
            raise UserError("--embed-init and --embed-scale must be above 0.")
        check_lambda(config.cas_lambda)
        if config.state_handoff != "none" and config.encoder_layers != config.decoder_layers:
            raise UserError(
                f"Each decoder layer starts from its encoder layer, but --encoder-layers is {config.encoder_layers} "
                f"and --decoder-layers is {config.decoder_layers}. Make them equal, or pass --state-handoff none."
            )
        if config.tie_embeddings == "all" and config.encoder_embed_dim != config.decoder_embed_dim:
            raise UserError("--tie-embeddings all needs --encoder-embed-dim and --decoder-embed-dim to be equal.")
        return config

    def rate(self, specific: float | None) -> float:
        return self.dropout if specific is None else specific
