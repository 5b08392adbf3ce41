"""Sampling translations."""

import json
import math
from collections import Counter

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.translation.ensemble import Ensemble
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.text.vocabularies.subwords import EOS, SPECIALS

LINES = [
    "Ich sage, dass der Hund die Katze sieht.",
    "",
    "der Hund",
    "der Hund",
    "Wir hoffen, dass die Eule das Kind hört.",
]


@pytest.fixture(scope="module")
def model(run):
    return cas_lstm_plugins.load(run)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}, {"temperature": 2, "top_k": 4, "top_p": 0.7}]
)
def test_first_tokens_follow_the_models_distribution(build, options):
    network = build("cas_lstm_tiny", 6).eval()
    network.decoder.output_bias.data[SPECIALS:] = torch.arange(6) / 2
    ensemble = Ensemble([network])
    ensemble.max_tokens = 1
    logits = network(torch.tensor([[5, EOS]]), torch.tensor([[EOS]]))[0, 0, SPECIALS:]
    weights = {SPECIALS + n: math.exp(logit / options.get("temperature", 1)) for n, logit in enumerate(logits.tolist())}
    likeliest = Counter(weights).most_common(options.get("top_k"))
    kept = {}
    for token, weight in likeliest:
        if sum(kept.values()) < options.get("top_p", 1) * sum(dict(likeliest).values()):
            kept[token] = weight

    draws = 3000
    found = ensemble.sample([([5], str(n)) for n in range(draws)], Sampling(**options), batch_size=draws)
    shares = {token: count / draws for token, count in Counter(sample.tokens[0] for sample in found).items()}
    assert shares == pytest.approx({token: weight / sum(kept.values()) for token, weight in kept.items()}, abs=0.025)


@pytest.mark.parametrize("arch", ["cas_lstm_tiny", "stack_transformer_tiny"])
def test_a_sample_has_its_own_seed_and_limit_and_the_models_score(build, arch):
    ensemble = Ensemble([build(arch, 30).double().eval()])
    jobs = [([5] * length, f"seed {length}") for length in (4, 1, 2, 3)]
    sampling = Sampling(temperature=3, top_k=20)
    together = ensemble.sample(jobs, sampling, batch_size=8)
    alone = ensemble.sample(jobs, sampling, batch_size=1)
    assert [sample.tokens for sample in together] == [sample.tokens for sample in alone]
    pairs = [(source, sample.tokens) for (source, _), sample in zip(jobs, together, strict=True)]
    assert all(0 < len(target) <= 3 * len(source) + 10 and min(target) >= SPECIALS for source, target in pairs)
    assert [sample.log_prob for sample in together] == pytest.approx(ensemble.log_probs(pairs, 8), abs=1e-3)


def test_the_seed_and_the_lines_number_decide(model):
    def sampled(lines=LINES, **options):
        return model.translate(lines, sample=True, temperature=2, **options)

    first = sampled(seed=1)
    assert first == sampled(seed=1, batch_size=1) != sampled(seed=2)
    assert first[:3] == sampled(LINES[:3], seed=1)
    assert first[1] == "" and first[2] != first[3]
    assert sampled() != sampled()
    several = model.nbest(LINES, 7, sample=True, temperature=2, seed=1)
    assert [samples[0].text for samples in several] == first
    assert len({sample.text for sample in several[0]}) == 7
    rescored = model.score([LINES[0]] * 7, [sample.text for sample in several[0]])
    assert [sample.score for sample in several[0]] == pytest.approx([pair.score for pair in rescored], abs=1e-3)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"temperature": 0}, {"top_p": 1e-9}])
def test_the_narrowest_sampling_is_greedy_search(model, options):
    assert model.translate(LINES, sample=True, **options) == model.translate(LINES, beam=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "--top-k is only for sampling"),
        ({"seed": 0}, "--seed is only for sampling"),
        ({"sample": True, "beam": 4}, "no beam"),
        ({"sample": True, "top_p": 1.5}, "at most 1"),
        ({"sample": True, "temperature": -1}, "0 or more"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(UserError, match=message):
        model.translate(LINES, **options)


def test_the_command_gives_what_python_does(casctl, run, model):
    words = ["translate", run, "--sample", "--top-k", 50, "--top-p", 0.99, "--temperature", 3, "--seed", 4]
    expected = model.nbest(LINES, 2, sample=True, top_k=50, top_p=0.99, temperature=3, seed=4)
    stdin = "\n".join(LINES).encode()
    assert casctl(*words, stdin=stdin).out.splitlines() == [samples[0].text for samples in expected]
    rows = map(json.loads, casctl(*words, "--nbest", 2, "--json", stdin=stdin).out.splitlines())
    texts = [[sample["text"] for sample in row["hypotheses"]] for row in rows]
    assert texts == [[sample.text for sample in samples] for samples in expected]
