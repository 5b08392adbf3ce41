import itertools
import random

import nltk
import pytest
import torch

from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis.parsing import bracket_f1, bracketed, spans_from_actions
from cas_lstm_plugins.analysis.probing import recording
from cas_lstm_plugins.ops.stack.viterbi import best_run
from cas_lstm_plugins.text.trees import read_trees
from cas_lstm_plugins.text.vocabularies.subwords import EOS
from tests.helpers.untrained_lms import TEXT, WITH_STACKS, untrained

LINES = [*TEXT, "", "runs", "the (dog) :-) runs\\ a\u00a0cat [red] $1"]
GOLD = """\
( (S (NP (DT The) (NN dog)) (, ,) (VP (VBZ sees)
       (NP (-NONE- *)) (NP (DT a) (NN cat))) (. .)) )
17\t(S (NP (NN Run)) (. !))
(S (-LRB- -LRB-) (NN dogs) (VBP run) (-RRB- -RRB-))
"""


def spans_of(text):
    """By NLTK's reading of a tree."""
    tree = nltk.Tree.fromstring(text)
    leaves = tree.treepositions("leaves")
    covered = ([n for n, leaf in enumerate(leaves) if leaf[: len(node)] == node] for node in tree.treepositions())
    return {(words[0], words[-1] + 1) for words in covered if len(words) > 1}


def test_any_actions_on_any_subwords_give_a_tree():
    draw = random.Random(0)
    for _ in range(300):
        ends = list(itertools.accumulate(draw.choices(range(4), k=draw.randint(2, 8))))
        spans = spans_from_actions(draw.choices(["push", "pop", "replace"], k=ends[-1]), ends)
        assert spans_of(bracketed(["w"] * len(ends), spans)) == spans | {(0, len(ends))}


def test_balanced_actions_give_the_brackets_of_a_dyck_string():
    actions = [{"(": "push", ")": "pop", "x": "no-op"}[symbol] for symbol in ")(()x)()(x"]
    assert spans_from_actions(actions, range(1, 11)) == {(1, 6), (2, 4), (6, 8), (8, 10)}


@pytest.mark.parametrize("name", WITH_STACKS)
def test_trees_are_over_the_users_words_and_do_not_depend_on_the_batch(build, name):
    model = untrained(build, name, "subword")
    trees = model.parse(LINES)
    assert trees == model.parse(LINES, batch_size=1)
    escaped = [line.replace("(", "-LRB-").replace(")", "-RRB-").replace("\u00a0", "_").split() for line in LINES]
    assert [nltk.Tree.fromstring(tree).leaves() for tree in trees] == escaped


@pytest.mark.parametrize("name", WITH_STACKS)
def test_a_tree_follows_the_actions_that_inspect_records(build, name):
    model = untrained(build, name)
    if name == "superposition rnn":  # or its bias alone would choose one action throughout
        torch.nn.init.normal_(model.models[0].decoder.actions.weight, std=10)
    line = " ".join(TEXT)
    [read] = model.reader.read([line], ["Line 1"])
    with recording(model.models[0]) as parts:
        model.models[0](torch.tensor([[EOS, *read.tokens]]))
    stack = [part for part in parts if part.heads][-1]
    scores = stack.heads[-1]
    if scores.dim() == 2:
        actions = [("push", "pop", "no-op")[action] for action in scores.argmax(1)]
    else:
        actions = [move.action for move in best_run(scores, stack.module.bound, "reference")]
    lead = len(actions) - len(read.tokens)
    expected = spans_from_actions(actions, [end + lead for end in read.ends])
    assert expected and model.parse([line], layer=-1, head=len(stack.heads)) == [bracketed(read.words, expected)]


def test_f1_leaves_out_punctuation_traces_and_trivial_spans(tmp_path):
    (tmp_path / "gold").write_text(GOLD)
    gold = list(read_trees(tmp_path / "gold"))
    # The first tree has {The dog, sees a cat, a cat}, the second one word, and the third no span that counts.
    result = bracket_f1([{(0, 3), (3, 5), (0, 6)}, set(), {(1, 3)}], gold)
    assert result.sentences == 2 and result.f1 == pytest.approx((40 + 100) / 2) and result.corpus_f1 == 40
    assert result.left_branching_corpus_f1 == pytest.approx(100 / 3)
    assert result.right_branching_corpus_f1 == pytest.approx(200 / 3)
    assert bracket_f1([tree.spans for tree in gold], gold).f1 == 100


def test_gold_sentences_are_parsed_as_their_raw_text_is(build, tmp_path):
    (tmp_path / "gold").write_text(GOLD)
    model = untrained(build, unit="subword", lowercase=True)
    trees = model.parse(["The dog , sees a cat .", "Run !", "( dogs run )"])
    assert model.parse(gold=tmp_path / "gold") == bracket_f1(
        list(map(spans_of, trees)), list(read_trees(tmp_path / "gold"))
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mogrifier", {}, "has no stack"),
        ("transformer", {}, "has no stack"),
        ("windowed", {"layer": 1}, "Give --layer 2"),
        ("windowed", {"layer": 3}, "has no layer 3"),
        ("superposition", {"head": 3}, "from 1 to 2"),
    ],
)
def test_refusals(build, name, options, message):
    with pytest.raises(UserError, match=message):
        untrained(build, name).parse(TEXT, **options)


@pytest.mark.parametrize(
    ("path", "sentences", "figures"),
    [
        ("natural-stories/all-parses.txt.penn.gz", 484, [8.1, 5.4, 40.7, 35.7]),
        ("natural-stories/all-parses-aligned.txt.penn.gz", 484, [8.1, 5.4, 40.7, 35.7]),
        pytest.param("craft-treebank/trees.tsv.xz", 29903, [12.1, 5.6, 34.8, 26.9], marks=pytest.mark.slow),
    ],
)
def test_the_branching_baselines_of_real_treebanks(shared, path, sentences, figures):
    gold = list(read_trees(shared / "data" / path))
    result = bracket_f1([set()] * len(gold), gold)
    found = [getattr(result, f"{side}_branching_{kind}") for side in ("left", "right") for kind in ("f1", "corpus_f1")]
    assert result.sentences == sentences and found == pytest.approx(figures, abs=0.05)
    assert "/" not in "".join(gold[0].bare_words())
