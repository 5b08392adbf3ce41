"""Continuations and the next token, against the scores of whole lines; and columns that go along with those."""

import json
import math

import pytest

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from tests.helpers.untrained_lms import untrained


@pytest.fixture(params=[("mogrifier", "subword", 1), ("stack rnn", "char", 1), ("superposition", "word", 2)], ids=str)
def model(build, request):
    name, unit, members = request.param
    return untrained(build, name, unit, members=members)


def test_a_prefix_and_its_continuation_add_up_to_the_line_wherever_it_is_cut(model):
    text = "the theory runs"
    [line] = model.score([text])
    cuts = range(len(text) + 1)
    parts = [text[:cut] for cut in cuts], [text[cut:] for cut in cuts]
    ended = model.score_continuations(*parts, separator="", end=True)
    for with_end, without in zip(ended, model.score_continuations(*parts, separator=""), strict=True):
        assert with_end.prefix_log_prob + with_end.log_prob == pytest.approx(line.log_prob, abs=1e-4)
        assert with_end.pieces == [*without.pieces, "</s>"] == line.pieces[-with_end.tokens :]
        assert without.log_prob - with_end.log_prob == pytest.approx(line.surprisals[-1] * math.log(2), abs=1e-4)
    assert ended[0].pieces == line.pieces and ended[-1].pieces == ["</s>"]


def test_a_subword_that_spans_the_joint_counts_for_the_continuation(build):
    model = untrained(build, "mogrifier", "subword")
    [within] = model.score_continuations(["a th"], ["e"], separator="")
    assert within.pieces == ["\u2581the"]
    assert within.log_prob == pytest.approx(model.score_continuations(["a"], ["the"])[0].log_prob)


@pytest.mark.parametrize(("prefix", "continuation"), [("a", "dog"), ("a ", "dog"), ("a", " dog"), ("", "a dog")])
def test_one_space_goes_between_the_two(build, prefix, continuation):
    model = untrained(build, "mogrifier", "byte")
    [scored] = model.score_continuations([prefix], [continuation], end=True)
    assert scored.prefix_log_prob + scored.log_prob == pytest.approx(model.score(["a dog"])[0].log_prob)


def test_the_next_token_has_a_distribution_that_gives_the_scores(model):
    prefixes = ["", "the dogs", "a"]
    distributions = model.next_token(prefixes)
    for log_probs, scored in zip(distributions, model.score_continuations(prefixes, ["cat"] * 3), strict=True):
        assert math.fsum(map(math.exp, log_probs.values())) == pytest.approx(1, abs=1e-5)
        assert list(log_probs.values()) == sorted(log_probs.values(), reverse=True) and "<pad>" not in log_probs
        assert log_probs[scored.pieces[0]] == pytest.approx(-scored.surprisals[0] * math.log(2), abs=1e-4)
    for best, log_probs in zip(model.next_token(prefixes, top=2), distributions, strict=True):
        assert list(best.values()) == list(log_probs.values())[:2]


def test_a_model_of_streams_predicts_from_the_state_that_it_scores_from(stream_run):
    model = cas_lstm_plugins.load(stream_run)
    [first] = model.next_token(top=1)
    [(word, log_prob)] = first.items()
    assert model.score([word])[0].surprisals[0] == pytest.approx(-log_prob / math.log(2), abs=1e-4)


def test_bad_arguments_are_refused(build):
    model = untrained(build, "mogrifier")
    with pytest.raises(UserError, match="1 prefixes and 2 continuations"):
        model.score_continuations(["the"], ["dog", "cat"])
    with pytest.raises(UserError, match="not one string"):
        model.score_continuations("ab", "cd")
    with pytest.raises(UserError, match="at least 1"):
        model.next_token(top=0)


def test_an_n_best_list_keeps_its_ids(casctl, lm_run):
    table = b'id,text,tokens\n007,"the dog, runs",a\n007,,b\n\n008,the cat,c\n'
    words = ["score", lm_run, "--keep-column", "id", "--keep-column", "3"]
    plain = casctl("score", lm_run, stdin=b"the dog, runs\n\nthe cat\n").out.splitlines()
    assert casctl(*words, stdin=table).out.splitlines() == [
        "log_prob\ttokens\tid\tinput_tokens",
        *map("\t".join, zip(plain, ["007", "007", "008"], "abc", strict=True)),
    ]
    records = map(json.loads, casctl(*words, "--json", stdin=table).out.splitlines())
    assert [(record["id"], record["tokens"]) for record in records] == [("007", 4), ("007", 1), ("008", 3)]
    by_token = casctl(*words, "--per-token", stdin=table).out.splitlines()
    assert [row.split("\t")[-1] for row in by_token] == ["tokens", *"aaaabccc"]


def test_scored_translations_keep_theirs(casctl, run, corpus):
    sources, targets = (path.read_text(encoding="utf-8").splitlines()[:2] for path in corpus["test"])
    table = f"id\tde\ten\nx\t{sources[0]}\t{targets[0]}\ny\t{sources[1]}\t{targets[1]}\n".encode()
    words = ["score", run, "--text-column", "de", "--reference-column", "en"]
    first, second = casctl(*words, stdin=table).out.splitlines()
    kept = casctl(*words, "--keep-column", "id", stdin=table).out.splitlines()
    assert kept == ["score\tlog_prob\ttokens\tid", f"{first}\tx", f"{second}\ty"]
    refused = casctl("score", run, "--reference", corpus["test"][1], "--keep-column", "id", stdin=table, status=1)
    assert "both sides in one table" in refused.err


def test_a_tag_is_refused_by_models_that_have_none(casctl, run, lm_run, corpus):
    source, reference = corpus["test"]
    assert "tag" in casctl("score", run, "-i", source, "--reference", reference, "--tag", "news", status=1).err
    assert "--tag is not for language models" in casctl("score", lm_run, "-i", source, "--tag", "news", status=1).err
