import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis.parsing import bracket_f1
from cas_lstm_plugins.text.labelled.examples import phrases
from cas_lstm_plugins.text.trees import MAX_DEPTH, read_trees


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "gold"

    def read(text):
        path.write_text(text, encoding="utf-8")
        return list(read_trees(path))

    return read


@pytest.mark.parametrize(
    ("opening", "comma", "stop"),
    [
        ('(PUNCT ")', "(PUNCT ,)", "(PUNCT .)"),
        ("($[ *LRB*)", "($, ,)", "($. .)"),
        ("(X ¿)", "(X ;)", "(X ?)"),
        ("(w 「)", "(w 、)", "(w 。)"),
        ("(T -LRB-)", "(T ،)", "(T ।)"),
        ("(SYM $)", "(_ --)", "(_ ...)"),
    ],
)
def test_f1_is_the_same_for_any_tags_of_punctuation(read, opening, comma, stop):
    tree = "(S {} (NP (A old) (N 5) (N %)) {} (VP (V sat) (PP (P on) (N mats))) {})"
    predicted = [{(0, 4), (5, 9), (5, 7)}]
    penn = bracket_f1(predicted, read(tree.format("(`` ``)", "(, ,)", "(. .)")))
    assert (penn.f1, penn.right_branching_f1) == pytest.approx((100 * 4 / 6, 100 * 4 / 7))
    assert bracket_f1(predicted, read(tree.format(opening, comma, stop))) == penn


@pytest.mark.parametrize(
    "text",
    ["( ( A cat ) ( sat down ) )", "((A (big cat)) (sat down))", "((我 们) (走 了))", "(S ((the cat) sat))", "()"],
)
def test_a_tree_without_labels_is_refused_and_loses_no_word(read, text):
    with pytest.raises(UserError, match="line 3: not a tree"):
        read(f"(S (N it)\n (V is))\n{text}")


def test_a_treebanks_bare_brackets_and_odd_words_are_read(read):
    first, second = read("( (S (N 8\u00a01/2) (V a\\)) (. .)) ((S (N b)))")
    assert (first.words, second.words) == (["8\u00a01/2", "a\\", "."], ["b"])


@pytest.mark.parametrize("kind", ["gold", "sentiment"])
def test_depth_is_limited(read, kind):
    def spans(depth):
        line = "(2 (2 a) " * (depth - 1) + "(2 a" + ")" * depth
        return read(line)[0].spans if kind == "gold" else phrases(line, "gold, line 1")

    assert len(spans(MAX_DEPTH)) == 2 * MAX_DEPTH - 1
    for depth in (MAX_DEPTH + 1, 20_000):
        with pytest.raises(UserError, match=f"line 1: this tree is more than {MAX_DEPTH} brackets deep"):
            spans(depth)


PIECES = st.sampled_from(
    [*"()() \t\n\\2a", "(2 ", "(2 a)", "(-NONE- *)", "*x*", "7\t", "\u00a0", "(2 " * 250, ")" * 250]
)
BRACKETS = st.lists(PIECES | st.text(max_size=2), max_size=14).map("".join)


@given(BRACKETS)
def test_any_text_gives_gold_trees_or_is_refused(read, text):
    try:
        trees = read(text)
    except UserError as error:
        assert "gold" in str(error)
        return
    for tree in trees:
        assert len(tree.words) == len(tree.punctuation()) and (0, len(tree.words)) in tree.spans


@given(BRACKETS)
def test_any_text_gives_a_sentiment_tree_or_is_refused(text):
    try:
        found = phrases(text, "here")
    except UserError as error:
        assert str(error).startswith("here: ")
        return
    assert len(found) == text.count("(") and all(phrase in found[-1][0] for phrase, _ in found)


def test_nltk_starts_without_the_libraries_that_it_seldom_calls_and_can_still_call_them(pytestconfig):
    script = """
import sys
from cas_lstm_plugins.text.trees import trees_in
assert trees_in("(S (N it))", "here")[0].leaves() == ["it"]
assert not {"sklearn", "scipy.stats"} & set(sys.modules)
from nltk.metrics import BigramAssocMeasures
assert 0 < BigramAssocMeasures.fisher(2, (4, 4), 20) < 1
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)


def test_another_scripts_full_stop_is_punctuation_under_any_tag(read):
    [tree] = read("(S (NN घर) (VB है) (SYM ।))")
    assert tree.punctuation() == [False, False, True]
