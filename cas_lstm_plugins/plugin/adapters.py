"""Each plain model as a fairseq model, and each named architecture as a fairseq architecture."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Optional, TypeVar

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.models import (
    BaseFairseqModel,
    FairseqEncoder,
    FairseqEncoderDecoderModel,
    FairseqIncrementalDecoder,
    FairseqLanguageModel,
    register_model,
    register_model_architecture,
)
from torch import Tensor, nn

from cas_lstm_plugins.architectures import ARCHITECTURES, Architecture
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models import MODELS
from cas_lstm_plugins.models.base import DataShape, Decoder, Encoded, Model
from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.ops.softmax_loss import OutputLayer
from cas_lstm_plugins.plugin.optim.adam import mark_embeddings
from cas_lstm_plugins.plugin.patches.fixes import keep_bf16_off_the_tpu

_Adapter = TypeVar("_Adapter", bound=type["Adapter"])
Output = tuple[Tensor, dict[str, list[Tensor]] | None]  # logits or features, and {"attn": [weights [B, T, S]]}


class _Part(nn.Module):
    """fairseq's view of a plain encoder or decoder, whose attributes it passes on."""

    def __init__(self, dictionary: Any, plain: nn.Module, max_length: int) -> None:
        super().__init__(dictionary)
        self.plain = plain
        self._max_length = max_length

    def __getattr__(self, name: str) -> Any:
        plain = super().__getattr__("plain")
        return plain if name == "plain" else getattr(plain, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self.plain.register_parameter(name, param)  # the trainer assigns each tied weight again

    def max_positions(self) -> int:
        return self._max_length


class _Encoder(_Part, FairseqEncoder):
    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None, packed: bool = True, **_: Any) -> Encoded:
        return self.plain(src_tokens, packed)

    def reorder_encoder_out(self, encoder_out: Encoded, new_order: Tensor) -> Encoded:
        return encoder_out.select(new_order)


class _Decoder(_Part, FairseqIncrementalDecoder):
    plain: Decoder

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: Encoded | None = None,
        incremental_state: dict[str, Any] | None = None,
        memory: Memory | None = None,
        **_: Any,
    ) -> Output:
        """The target so far [B, T] -> features [B, T, d], or with `incremental_state` those of the last token alone."""
        if incremental_state is not None:
            features, attention = self._step(prev_output_tokens, encoder_out, incremental_state)
        elif memory is not None:
            features, attention = self.plain(prev_output_tokens, memory=memory), None
        else:
            features, attention = self.plain.attend(prev_output_tokens, encoder_out)
        return features, None if attention is None else {"attn": [attention]}

    @torch.no_grad()
    def _step(self, tokens: Tensor, source: Encoded | None, kept: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        state = self.get_incremental_state(kept, "state")
        unread = tokens[:, -1:]
        if state is None:
            state = self.plain.stepper(len(tokens)).start(len(tokens), source)
            self.set_incremental_state(kept, "state", state)
            unread = tokens
        for column in unread.unbind(1):
            features = state.step(column)
        return features[:, None], None if state.attention is None else state.attention[:, None]

    def reorder_incremental_state(self, incremental_state: dict[str, Any], new_order: Tensor) -> None:
        if state := self.get_incremental_state(incremental_state, "state"):
            state.reorder(new_order)
            state.keep_sources(new_order)  # fairseq gives each hypothesis its own copy of the source

    def output_layer(self, features: Tensor, **_: Any) -> Tensor:
        return self.plain.logits(features)

    def forward(
        self, prev_output_tokens: Tensor, *args: Any, features_only: bool = False, unformed: bool = False, **kwargs: Any
    ) -> tuple[Tensor | OutputLayer, dict[str, list[Tensor]] | None]:
        """The logits, or the features. With `unformed`, a caller also accepts the logits as an `OutputLayer`."""
        features, extra = self.extract_features(prev_output_tokens, *args, **kwargs)
        if features_only:
            return features, extra
        return self.plain.output_layer(features) if unformed else self.output_layer(features), extra


class Adapter(BaseFairseqModel):
    """A fairseq model round a `plain` one, whose parts it has as its own. So both have the same state dict."""

    plain_type: ClassVar[type[Model]]
    plain: Model
    replayable = True  # see `ReplayedCriterion`
    replay_arguments: ClassVar[dict[str, Any]] = {"packed": False}

    def __init__(self, plain: Model, task: Any) -> None:
        BaseFairseqModel.__init__(self)  # not its subclasses', which would take an encoder and a decoder as parts
        self.__dict__.update(plain=plain, _modules=plain._modules)
        mark_embeddings(plain)

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "Adapter":
        config_type = cls.plain_type.config_type
        names = [field.name for field in dataclasses.fields(config_type)]
        config = config_type(**{name: getattr(cfg, name) for name in names if hasattr(cfg, name)})
        source = task.source_dictionary
        target = task.target_dictionary
        data = DataShape(
            symbols=len(target),
            source_symbols=None if source == target else len(source),
            classes=len(getattr(task, "labels", None) or ()),
            sides=getattr(task, "sides", 1),
        )
        return cls(cls.plain_type.build(config, data), task)

    def prepare_for_inference_(self, cfg: Any) -> None:
        super().prepare_for_inference_(cfg)
        if cfg.generation.retain_dropout_modules:
            raise UserError("These models keep all of their dropout or none. Leave out --retain-dropout-modules.")
        self.plain.train(cfg.generation.retain_dropout)


class _WithDecoder(Adapter):
    """`decoder` is the view that fairseq's generator needs, while the submodule of that name is the plain one."""

    def __init__(self, plain: Model, task: Any) -> None:
        super().__init__(plain, task)
        self.__dict__["decoder"] = _Decoder(task.target_dictionary, plain.get_submodule("decoder"), plain.max_length)


class _LanguageModel(_WithDecoder, FairseqLanguageModel):
    pass


class _Translator(_WithDecoder, FairseqEncoderDecoderModel):
    def __init__(self, plain: Model, task: Any) -> None:
        super().__init__(plain, task)
        self.__dict__["encoder"] = _Encoder(task.source_dictionary, plain.get_submodule("encoder"), plain.max_length)


def _registered(name: str) -> Callable[[_Adapter], _Adapter]:
    """Registers an adapter for `MODELS[name]`, with that model's options as the dataclass that fairseq wants."""

    def register(adapter: _Adapter) -> _Adapter:
        adapter.plain_type = MODELS[name]
        fields = [
            (
                field.name,
                Optional[field.type] if isinstance(field.type, types.UnionType) else field.type,  # noqa: UP045
                dataclasses.field(default=field.default, metadata=field.metadata),
            )
            for field in dataclasses.fields(adapter.plain_type.config_type)
        ]  # fairseq reads `Optional[int]` but not `int | None`
        adapter.Options = options = dataclasses.make_dataclass("Options", fields, bases=(FairseqDataclass,))
        options.__module__ = __name__  # fairseq pickles its configs for each GPU's process
        options.__qualname__ = f"{adapter.__name__}.Options"
        return register_model(name, dataclass=options)(adapter)

    return register


@_registered("cas_lstm")
class CASLSTMModel(_Translator):
    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> Adapter:
        if getattr(getattr(task, "cfg", None), "left_pad_target", False):
            raise UserError("The recurrent decoder needs targets padded on the right. Leave out --left-pad-target.")
        return super().build_model(cfg, task)


@_registered("mogrifier_seq2seq")
class MogrifierSeq2Seq(_Translator):
    pass


@_registered("stack_transformer")
class StackTransformerModel(_Translator):
    pass


@_registered("mogrifier_lm")
class MogrifierLanguageModel(_LanguageModel):
    pass


@_registered("stack_rnn_lm")
class StackRNNLanguageModel(_LanguageModel):
    pass


@_registered("stack_transformer_lm")
class StackTransformerLanguageModel(_LanguageModel):
    pass


@_registered("cas_classifier")
class ClassifierModel(Adapter):
    def forward(self, src_tokens: Tensor, packed: bool = True, **_: Any) -> Tensor:
        return self.plain(src_tokens, packed)


def _check_widths_are_left_to_budget(architecture: Architecture, given: Mapping[str, Any]) -> None:
    config_type = MODELS[architecture.model].config_type
    settings = architecture.settings_for(given)
    for name in config_type.budget_widths():
        usual = settings.get(name, getattr(config_type, name))
        if given.get(name, usual) != usual:
            raise UserError(f"{flag_name(name)} and --parameter-budget both set the width. Give one of them.")


def _fill_in(architecture: Architecture, args: Any) -> None:
    """Set each of the architecture's model options that the user did not give."""
    keep_bf16_off_the_tpu(args)
    given = args if isinstance(args, Mapping) else vars(args)
    if given.get("parameter_budget"):
        _check_widths_are_left_to_budget(architecture, given)
    for name, value in architecture.settings_for(given).items():
        if not hasattr(args, name):
            setattr(args, name, value)


for _name, _architecture in ARCHITECTURES.items():
    register_model_architecture(_architecture.model, _name)(functools.partial(_fill_in, _architecture))
