"""The classifier's bag of words, against scikit-learn."""

import pytest
import torch
from torch.testing import assert_close

import cas_lstm_plugins
from cas_lstm_plugins.families.classification.preprocess import preprocess_classification
from cas_lstm_plugins.models import bag_of_words
from cas_lstm_plugins.models.bag_of_words import BagOfWords
from cas_lstm_plugins.text.vocabularies.subwords import PAD, SPECIALS, UNK

SYMBOLS = 30


def fitted(tokens, labels, bag=None):
    rows, sides, _ = tokens.shape
    bag = bag or BagOfWords(SYMBOLS, sides, 3)
    features = tokens + SYMBOLS * torch.arange(sides)[:, None]
    bag.fit(torch.arange(rows)[:, None, None].expand_as(tokens).flatten(), features.flatten(), labels)
    return bag


@pytest.mark.parametrize("sides", [1, 2])
def test_the_probabilities_are_scikit_learns(sides):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import ComplementNB

    def words(row):
        return [f"{side} {token}" for side, text in enumerate(row) for token in text if token >= SPECIALS]

    train, test = torch.randint(SYMBOLS - 3, (60, sides, 7)), torch.randint(SYMBOLS, (20, sides, 9))
    train[0], test[0], test[1] = PAD, PAD, UNK  # rows with no word
    labels = torch.randint(3, (60,))
    tfidf = TfidfVectorizer(analyzer=words, binary=True)
    seen, unseen = tfidf.fit_transform(train.tolist()), tfidf.transform(test.tolist())
    regression = LogisticRegression(C=bag_of_words._INVERSE_PENALTY, tol=1e-8, max_iter=1000)
    bayes = ComplementNB(alpha=bag_of_words._SMOOTHING)
    first, second = (model.fit(seen, labels).predict_log_proba(unseen) for model in (regression, bayes))
    expected = torch.tensor(first + bag_of_words._BAYES_FACTOR * second).float().softmax(1)
    assert_close(fitted(train, labels)(test).softmax(1), expected, rtol=0, atol=0.01)


def test_a_second_fit_keeps_the_words_and_classes_that_it_does_not_meet():
    old, new = (torch.arange(first, first + 3).view(3, 1, 1) for first in (10, 20))
    bag = fitted(new, torch.tensor([0, 1, 1]), fitted(old, torch.arange(3)))
    assert bag(torch.cat([old, new])).argmax(1).tolist() == [0, 1, 2, 0, 1, 1]


def test_after_one_update_the_small_preset_knows_its_words_and_so_does_its_export(fit, casctl, tmp_path):
    rows = [f"word{label}x{n % 4} filler{n},class{label}" for n in range(12) for label in range(5)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    preprocess_classification(dict.fromkeys(("train", "valid"), tmp_path / "rows.csv"), tmp_path / "data")
    fit(tmp_path / "run", data=tmp_path / "data", arch="cas_classifier_small", max_updates=1)
    casctl("export", tmp_path / "run", "--out", tmp_path / "model")
    found = cas_lstm_plugins.load(tmp_path / "model").classify([f"unseen word{label}x1" for label in range(5)])
    assert [row.label for row in found] == [f"class{label}" for label in range(5)]
