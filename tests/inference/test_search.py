"""The search and the decoders' steps, against fairseq's generator and against whole-sequence scores."""

import itertools
import random

import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.families.translation.ensemble import Ensemble
from cas_lstm_plugins.inference.batching import mean_log_probs, padded
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.inference.ranking import top_k
from cas_lstm_plugins.inference.search import Search
from cas_lstm_plugins.ops.stack import KINDS
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD, SPECIALS, UNK

WORDS = 12
RECURRENT = {f"{side}_{size}": 8 for side in ("encoder", "decoder") for size in ("embed_dim", "hidden_size")}
TRANSFORMER = {"embed_dim": 16, "ffn_dim": 16, "stack_heads": 2}
BOUNDS = {"stack_window": 3, "stack_depth": 2}
MODELS = {
    "cas": ("cas_lstm_tiny", RECURRENT),
    "rounds": ("cas_lstm_tiny", RECURRENT | {"mogrifier_rounds": 3, "mogrifier_rank": 2, "decoder_embed_dim": 5}),
    "reverse-copy": ("mogrifier_reverse_copy", {"hidden_size": 8, "mogrifier_rank": 2}),
    "mogrifier-lm": ("mogrifier_lm_tiny", {"hidden_size": 8, "softmaxes": 2, "cell": "cas"}),
    **{
        f"{name}-{stack}": (arch, options | {"stack": stack})
        for name, arch, options, stacks in (
            ("transformer", "stack_transformer_tiny", TRANSFORMER, ("none", *KINDS)),
            ("bounded", "stack_transformer_tiny", TRANSFORMER | BOUNDS | {"tie_embeddings": "none"}, KINDS),
            ("transformer-lm", "stack_transformer_lm_tiny", TRANSFORMER, ("none", *KINDS)),
            ("rnn", "stack_rnn_lm_reversal", {"hidden_size": 8, "shortcut_gain": 2.0}, ("none", *KINDS)),
            ("stream", "stack_rnn_lm_stream", {"hidden_size": 8} | BOUNDS, ("none", *KINDS)),
        )
        for stack in stacks
    },
}
ENSEMBLES = [*MODELS, "cas transformer-nondeterministic", "mogrifier-lm rnn-superposition transformer-lm-none"]
SOURCES = [[4, 9, 5, 7, 11, EOS], [6, EOS], [8, 8, 15, EOS]]
LIMITS = [7, 3, 5]


@pytest.fixture
def adapters(build_for_fairseq):
    def adapters(names, words=WORDS):
        models = [
            build_for_fairseq(MODELS[name][0], words, **MODELS[name][1]).double().eval() for name in names.split()
        ]
        for weight in (weight for model in models for weight in model.parameters()):
            weight.data += 0.3 * torch.randn_like(weight)  # fresh models are all but uniform
        return models

    return adapters


def source_for(models, sources=SOURCES):
    return padded(sources, torch.device("cpu")) if hasattr(models[0], "encoder") else None


@torch.no_grad()
def rescored(models, source, tokens):
    """The log-probability of these tokens and their end, from one pass over the whole sequence."""
    inputs = [torch.tensor([source])] if hasattr(models[0], "encoder") else []
    log_probs = mean_log_probs([model(*inputs, torch.tensor([[EOS, *tokens]]))[0].log_softmax(1) for model in models])
    return log_probs[range(len(tokens) + 1), [*tokens, EOS]].sum().item()


def test_the_cases_cover_every_decoder():
    kinds = {architecture.model for architecture in ARCHITECTURES.values()} - {"cas_classifier"}
    assert {ARCHITECTURES[arch].model for arch, _ in MODELS.values()} == kinds


@pytest.mark.parametrize("names", ENSEMBLES)
@pytest.mark.parametrize("beam", [1, 4])
def test_beams_hold_fairseqs_hypotheses_with_their_true_scores(adapters, names, beam):
    models = adapters(names)
    plain = [model.plain for model in models]
    found = Search(plain).beam(source_for(plain), LIMITS, beam)
    for source, limit, hypotheses in zip(SOURCES, LIMITS, found, strict=True):
        generator = SequenceGenerator(
            models,
            models[0].decoder.dictionary,
            beam,
            max_len_b=limit,  # one for the whole batch, so each sentence goes alone
            min_len=int(hasattr(plain[0], "encoder")),
            normalize_scores=False,
        )
        generator.token_indices_to_suppress = torch.tensor([BOS, UNK])
        [expected] = generator.generate(models, {"net_input": {"src_tokens": torch.tensor([source])}})
        assert [own.tokens for own in hypotheses] == [theirs["tokens"][:-1].tolist() for theirs in expected]
        scores = pytest.approx([own.log_prob for own in hypotheses], abs=1e-4)
        assert [theirs["score"].item() for theirs in expected] == scores
        assert [rescored(plain, source, own.tokens) for own in hypotheses] == scores


def test_a_beam_wider_than_all_translations_finds_each_of_them(adapters):
    [model] = adapters("transformer-superposition", words=3)
    [hypotheses] = Search([model.plain]).beam(torch.tensor([[4, 5, EOS]]), [3], size=100)
    words = range(SPECIALS, SPECIALS + 3)
    every = [list(tokens) for length in (1, 2, 3) for tokens in itertools.product(words, repeat=length)]
    every.sort(key=lambda tokens: -rescored([model.plain], [4, 5, EOS], tokens))
    assert [own.tokens for own in hypotheses] == every


@pytest.mark.parametrize("names", ENSEMBLES)
def test_a_sample_has_its_true_score_and_does_not_depend_on_its_batch(adapters, names):
    plain = [model.plain for model in adapters(names)]
    search = Search(plain)

    def sample(numbers):
        source = source_for(plain, [SOURCES[n] for n in numbers])
        return search.sample(source, [LIMITS[n] for n in numbers], list(map(random.Random, numbers)), Sampling(top_k=9))

    for n, (tokens, log_prob) in enumerate(sample([0, 1, 2])):
        assert len(tokens) <= LIMITS[n] and not {BOS, PAD, EOS, UNK} & set(tokens)
        assert tokens == sample([n])[0].tokens
        assert log_prob == pytest.approx(rescored(plain, SOURCES[n], tokens), abs=1e-4)


def test_a_prompt_is_continued_as_if_the_model_had_written_it(adapters):
    [model] = adapters("rnn-nondeterministic")
    model.plain.decoder.output.bias.data[EOS] = -50  # only the limit ends a line
    search = Search([model.plain])
    greedy = {"generators": [random.Random()] * 3, "sampling": Sampling(temperature=0)}
    whole = search.sample(None, [6, 6, 6], **greedy)[0].tokens
    assert len(whole) == 6
    continued = search.sample(None, [4, 2, 0], prompts=[whole[:2], whole[:1], whole[:3]], **greedy)
    assert [own.tokens for own in continued] == [whole[2:], whole[1:3], []]


@given(width=st.integers(1, 3000), k=st.integers(1, 12), ruled_out=st.sampled_from([0.0, 0.5, 0.999]))
def test_top_k_is_torchs(width, k, ruled_out):
    values = torch.randn(3, width).masked_fill(torch.rand(3, width) < ruled_out, -torch.inf)
    best, places = top_k(values, min(k, width))
    assert torch.equal(best, values.topk(min(k, width)).values) and torch.equal(best, values.gather(1, places))
    assert all(len(set(row)) == len(row) for row in places.tolist())


@pytest.mark.parametrize(("beam", "sentences"), [(1, 40), (5, 40), (20, 10), (300, 1)])
def test_batches_shrink_as_the_beam_grows(adapters, beam, sentences):
    [model] = adapters("cas", words=3)
    sizes = []
    model.plain.encoder.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    Ensemble([model.plain]).search([[4]] * 41, beam, batch_size=40)
    assert max(sizes) == sentences and sum(sizes) == 41
