"""Our language models as Hugging Face models, and the files that let transformers open an export.

The classes are adapters: all that is computed is in `models/`, behind `Decoder`. Shapes are as in `models/base.py`.
"""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.architectures import model_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.building import build_models
from cas_lstm_plugins.inference.scoring import warm_start
from cas_lstm_plugins.models import MODELS
from cas_lstm_plugins.models.base import DataShape, Decoder, DecoderOnly, DecoderState
from cas_lstm_plugins.models.budget import NoInitialisation
from cas_lstm_plugins.models.streaming import StreamDecoder
from cas_lstm_plugins.storage.model_folder import CARD, ModelFolder
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD, UNK
from cas_lstm_plugins.text.vocabularies.units import WordForm

try:
    from transformers import AutoConfig, Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
    from transformers.utils.deprecation import deprecate_kwarg
except ImportError as error:
    raise UserError(
        f"The Hugging Face format needs transformers 5 ({error}). In a checkout, run: pip install '.[hugging-face]'"
    ) from None

# transformers looks for the classes in the folder itself. They are subclasses, since `save_pretrained` copies the
# file that defines a class, and a copy of ours would not follow this package.
_MODULE_NAME = "modeling_cas"
_MODULE = '''"""The classes that transformers opens this folder with. They need cas-lstm-plugins."""

from cas_lstm_plugins import hugging_face


class CASConfig(hugging_face.CASConfig):
    pass


class CASModel(hugging_face.CASModel):
    config_class = CASConfig


class CASForCausalLM(hugging_face.CASForCausalLM):
    config_class = CASConfig
'''
_CARD_SECTION = """
## With transformers

Install cas-lstm-plugins from a checkout, with `pip install '.[hugging-face]'`. The code that this folder asks you to
trust only imports that package.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("MODEL", trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained("MODEL", trust_remote_code=True)
```
"""
_AUTO_CLASSES = {"AutoConfig": "CASConfig", "AutoModel": "CASModel", "AutoModelForCausalLM": "CASForCausalLM"}
# As transformers' own models do. A cache that went unused would give wrong results and no error.
_takes_the_caches_old_name = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


class CASConfig(PreTrainedConfig):
    """What `config.json` holds.

    Attributes:
        arch: The name of the architecture.
        options: Its options, as in an export's manifest.
        warm_start: Whether a line starts in the state that follows an end of line, as for a model of streams.
        hidden_size: The width of `last_hidden_state`.
        max_position_embeddings: The model's length limit. Giving another is like `--length-limit`.
    """

    model_type = "cas_lstm_plugins"
    keys_to_ignore_at_inference = ("cache",)

    arch: str = ""
    options: dict[str, str | float | bool | None] = field(default_factory=dict)
    warm_start: bool = False
    vocab_size: int = 0
    hidden_size: int = 0
    max_position_embeddings: int = 0
    bos_token_id: int = EOS
    eos_token_id: int = EOS
    pad_token_id: int = PAD
    tie_word_embeddings: bool = True  # those that the model itself ties


# Once a model has been loaded, its tokeniser then opens with no question about trust, which minicons cannot answer.
AutoConfig.register(CASConfig.model_type, CASConfig, exist_ok=True)


def _build_decoder(config: CASConfig) -> Decoder:
    options: dict[str, Any] = dict(config.options)
    if "length_limit" in options:
        options["length_limit"] = config.max_position_embeddings + 1  # for a start symbol that a tool left out
    model_type = MODELS[model_name(config.arch)]
    model = model_type.build(model_type.config_type(**options), DataShape(config.vocab_size))
    assert isinstance(model, DecoderOnly)
    if isinstance(model.decoder, StreamDecoder):
        model.decoder.starts_warm = config.warm_start
    return model.decoder


def _text_positions(tokens: Tensor, is_real: Tensor) -> Tensor:
    """[B, T]: true where a token is neither padding nor a start symbol.

    Tools give a line one start symbol, or none, or one besides the tokeniser's. The model always reads exactly one.
    """
    is_real = is_real & tokens.ne(PAD)
    has_begun = (is_real & tokens.ne(EOS)).cumsum(1) > 0
    return is_real & has_begun


def _read_whole(decoder: Decoder, tokens: Tensor, is_text: Tensor) -> Tensor:
    """tokens [B, T] -> features [B, T, d]. A position that is not text gets the features of the one before it."""
    text_first = (~is_text).byte().argsort(dim=1, stable=True)
    read_so_far = is_text.cumsum(1)
    lines = tokens.masked_fill(~is_text, PAD).gather(1, text_first)[:, : int(read_so_far.max())]
    features = decoder(F.pad(lines, (1, 0), value=EOS))
    return features.take_along_dim(read_so_far[..., None], dim=1)


@dataclass
class _Group:
    """Rows that have their padding in the same places, and so take their steps together."""

    rows: Tensor  # [n], of the whole batch
    state: DecoderState
    features: Tensor  # [n, d], after the last step


class DecoderCache(Cache):
    """The states, stacks, keys and values of a batch that is being generated. It can go forward only.

    Padding must not move a state, and all rows of a `DecoderState` step at once, so each `_Group` has its own.
    """

    is_compileable = False
    is_croppable = False

    @torch.no_grad()
    def __init__(self, decoder: Decoder, is_text: Tensor) -> None:
        """`is_text` [B, T] is for the prompts, which `read` gets next."""
        super().__init__(layers=[])
        self._length = 0
        self._groups = []
        stepper = decoder.stepper(len(is_text))
        patterns, pattern_of_row = is_text.unique(dim=0, return_inverse=True)
        for pattern in range(len(patterns)):
            rows = pattern_of_row.eq(pattern).nonzero()[:, 0]
            state = stepper.start(len(rows), None)
            self._groups.append(_Group(rows, state, state.step(torch.full_like(rows, EOS)).clone()))

    @torch.no_grad()
    def read(self, tokens: Tensor, is_text: Tensor) -> Tensor:
        """`_read_whole` for the tokens [B, T] that follow all those read so far."""
        some_features = self._groups[0].features
        features = some_features.new_empty(*tokens.shape, some_features.size(1))
        for group in self._groups:
            patterns = is_text[group.rows]
            if not patterns.eq(patterns[0]).all():
                raise UserError("Rows that began alike are padded differently later. Give whole prompts at once.")
            for position, is_read in enumerate(patterns[0].tolist()):
                if is_read:
                    group.features = group.state.step(tokens[group.rows, position]).clone()
                features[group.rows, position] = group.features
        self._length += tokens.size(1)
        return features

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many positions have been read, with the padding."""
        return self._length

    @torch.no_grad()
    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Let row i continue from the old row beam_idx[i]."""
        for group in self._groups:
            group.rows, sources = beam_idx[:, None].eq(group.rows).nonzero(as_tuple=True)
            if len(sources):
                group.state.reorder(sources)
                group.features = group.features[sources]
        self._groups = [group for group in self._groups if len(group.rows)]


class _Adapter(PreTrainedModel):
    """Its weights have the names that they have in our model, so one file serves both."""

    config_class = CASConfig
    _is_stateful = True  # so transformers refuses assisted generation, which would wind the cache back

    def __init__(self, config: CASConfig) -> None:
        super().__init__(config)
        self.decoder = _build_decoder(config)
        first_names = {weight: name for name, weight in self.named_parameters()}
        all_names = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {
            name: first_names[weight] for name, weight in all_names if name != first_names[weight]
        }
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Our modules initialise themselves."""

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str] | None, *args: object, **kwargs: object) -> object:
        """As transformers does it, and then the constants that the file of weights does not hold."""
        loaded = super().from_pretrained(folder, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        with torch.random.fork_rng(devices=[]), NoInitialisation():
            fresh = _build_decoder(model.config)
        stored = fresh.state_dict()
        for name, buffer in fresh.named_buffers():
            if name not in stored:  # transformers leaves these uninitialised
                model.decoder.get_buffer(name).copy_(buffer)
        return loaded

    def _read(
        self, tokens: Tensor, mask: Tensor | None, cache: DecoderCache | None, use_cache: bool | None
    ) -> tuple[Tensor, DecoderCache | None]:
        """tokens [B, T] -> features [B, T, d], and any cache. The mask may also cover what the cache has read."""
        is_real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask[:, -tokens.size(1) :].bool()
        if cache is not None:
            return cache.read(tokens, is_real), cache
        is_text = _text_positions(tokens, is_real)
        if not use_cache:
            return _read_whole(self.decoder, tokens, is_text), None
        cache = DecoderCache(self.decoder, is_text)
        return cache.read(tokens, is_text), cache


class CASModel(_Adapter):
    """What `AutoModel` gives: the features from which each next token is predicted."""

    @_takes_the_caches_old_name
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: DecoderCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **unused: object,
    ) -> BaseModelOutputWithPast:
        """input_ids and attention_mask [B, T], padded on either side -> `last_hidden_state` [B, T, d]."""
        features, cache = self._read(input_ids, attention_mask, cache, use_cache)
        hidden_states = (features,) if output_hidden_states or self.config.output_hidden_states else None
        return BaseModelOutputWithPast(last_hidden_state=features, cache=cache, hidden_states=hidden_states)


class CASForCausalLM(_Adapter, GenerationMixin):
    """What `AutoModelForCausalLM` gives."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @_takes_the_caches_old_name
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: DecoderCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        **unused: object,
    ) -> CausalLMOutputWithPast:
        """input_ids, attention_mask and labels [B, T] -> `logits` [B, T, V], or only the last `logits_to_keep`."""
        features, cache = self._read(input_ids, attention_mask, cache, use_cache)
        hidden_states = (features,) if output_hidden_states or self.config.output_hidden_states else None
        logits = self.decoder.logits(features[:, -logits_to_keep:])
        loss = None
        if labels is not None:  # padding and start symbols are not predicted, even if the caller left them in
            targets = labels.where(_text_positions(input_ids, input_ids != PAD), -100)[:, 1:]
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache, hidden_states=hidden_states)


def add_files(export: ModelFolder) -> None:
    """Write into the folder of an exported language model all that transformers needs to open it.

    Raises:
        UserError: The model's tokens cannot be given exactly.
    """
    from cas_lstm_plugins.hugging_face.tokenizer import tokenizer_of

    manifest = export.manifest
    [model] = build_models([export], "cpu")
    tokenizer = tokenizer_of(export.vocabulary, manifest.unit, WordForm.from_name(manifest.text_form), model.max_length)
    tokenizer.save_pretrained(export.path)

    options = dict(export.config)
    with torch.no_grad():
        features = model.decoder(torch.tensor([[EOS]]))
    config = CASConfig(
        arch=options.pop("_name"),
        options=options,
        warm_start=bool(warm_start([model])),
        vocab_size=len(export.vocabulary.pieces),
        hidden_size=features.size(2),
        max_position_embeddings=model.max_length,
        dtype="float32",
        architectures=[CASForCausalLM.__name__],
        auto_map={auto_class: f"{_MODULE_NAME}.{ours}" for auto_class, ours in _AUTO_CLASSES.items()},
    )
    config.save_pretrained(export.path)
    generation = GenerationConfig(  # `casctl generate` never draws the unknown symbol either
        bos_token_id=EOS, eos_token_id=EOS, pad_token_id=PAD, suppress_tokens=[UNK], use_cache=True
    )
    generation.save_pretrained(export.path)
    (export.path / f"{_MODULE_NAME}.py").write_text(_MODULE, encoding="utf-8")
    with (export.path / CARD).open("a", encoding="utf-8") as card:
        card.write(_CARD_SECTION)
