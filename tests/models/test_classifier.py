from argparse import Namespace

import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins.families.classification.evaluation import label_agreement
from cas_lstm_plugins.models.classifier import TOKENS_AT_ONCE
from cas_lstm_plugins.plugin.criterions import ClassificationLoss, ClassificationLossConfig

SMALL = {"hidden_size": 5, "embed_dim": 4, "head_size": 6}
PAIRS = torch.tensor([[[4, 5, 6, 7], [8, 1, 1, 1]], [[9, 4, 1, 1], [5, 5, 6, 1]], [[7, 1, 1, 1], [7, 1, 1, 1]]])


@pytest.fixture
def classifier(build):
    return lambda arch="cas_classifier_tiny", sides=2, **options: build(
        arch, task={"labels": "abc", "sides": sides}, **options
    )


@pytest.mark.parametrize(
    ("layers", "directions", "head_layers", "count"),
    [(2, 1, 1, 2_861_247), (2, 2, 2, 6_767_995), (3, 1, 2, 4_814_395), (3, 2, 2, 8_570_995)],
)
def test_the_papers_snli_sizes(classifier, layers, directions, head_layers, count):
    model = classifier("cas_classifier_snli", num_layers=layers, directions=directions, head_layers=head_layers)
    second_biases = directions * 4 * 300
    assert sum(weight.numel() for weight in model.parameters() if weight.requires_grad) == count - second_biases


@pytest.mark.parametrize("pooling", ["max", "mean", "last"])
@pytest.mark.parametrize(
    "options",
    [{}, {"cell": "lstm", "residual": True, "directions": 1, "num_layers": 3}, {"mogrifier_rounds": 2}],
    ids=str,
)
def test_pooling_in_a_padded_batch_is_that_of_each_sentence_alone(classifier, pooling, options):
    encoder, tokens = classifier(**SMALL, **options, pooling=pooling).sentences.double().eval(), PAIRS.flatten(0, 1)
    expected = []
    for row in tokens:
        outputs = encoder.rnn(encoder.embed(row[row != 1]))[0]
        pooled = {"max": outputs.amax(0), "mean": outputs.mean(0), "last": torch.cat([outputs[-1, :5], outputs[0, 5:]])}
        expected.append(pooled[pooling])
    results = [encoder(tokens), torch.stack(expected)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(own.sin().sum(), list(encoder.parameters())) for own in results))


@pytest.mark.parametrize("features", ["all", "symmetric"])
def test_pair_features(classifier, features):
    model = classifier(**SMALL, pair_features=features).eval()
    a, b = (model.sentences(PAIRS[:, side]) for side in (0, 1))
    expected = torch.cat([a, b, (a - b).abs(), a * b][0 if features == "all" else 2 :], dim=1)
    assert_close(model(PAIRS), model.head(expected))


def test_a_batch_in_pieces_has_the_same_gradients_and_holds_few_states(classifier, monkeypatch):
    model = classifier(**SMALL, embed_dropout=0.0, head_dropout=0.0).double().train()
    tokens = torch.randint(4, 10, (12, 2, 30))
    tokens[torch.arange(30) >= torch.randint(1, 31, (12, 2, 1))] = 1

    def run():
        held = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x.numel()) or x, lambda x: x):
            logits = model(tokens)
        return [logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))], sum(held)

    whole, held_whole = run()
    monkeypatch.setitem(TOKENS_AT_ONCE, "cpu", 25)  # less than the longest text
    in_pieces, held_in_pieces = run()
    assert_close(in_pieces, whole)
    assert held_in_pieces < held_whole / 10


def test_pieces_are_computed_again_with_the_same_dropout(classifier, monkeypatch):
    monkeypatch.setitem(TOKENS_AT_ONCE, "cpu", 4)
    encoder = classifier(**SMALL, embed_dropout=0.5).sentences.double().train()

    def seeded(weight):  # gradcheck moves the embeddings in place
        torch.manual_seed(0)
        return encoder(PAIRS.flatten(0, 1))

    assert torch.autograd.gradcheck(seeded, encoder.embed.weight, fast_mode=True)


def test_one_row_trains_and_leaves_batch_norm_alone(classifier):
    model = classifier(**SMALL).train()
    model(PAIRS[:1]).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters()) and not model.head[0].running_mean.any()
    model(PAIRS)
    assert model.head[0].running_mean.any()


def test_the_penalty_is_the_unsquared_norm_of_the_trained_weights(classifier):
    model = classifier(**SMALL, embeddings="frozen", embed_dropout=0.0, head_dropout=0.0).train()
    trained, target = [weight for weight in model.parameters() if weight.requires_grad], torch.tensor([0, 2, 1])
    criterion = ClassificationLoss(ClassificationLossConfig(l2_penalty=0.3), Namespace())
    loss, rows, logged = criterion(model, {"net_input": {"tokens": PAIRS}, "target": target, "ntokens": 1})
    entropy = torch.nn.functional.cross_entropy(model(PAIRS), target)
    expected = entropy + 0.3 * torch.cat([weight.flatten() for weight in trained]).norm()
    assert_close((loss / rows, logged["loss"] / rows), (expected, entropy))
    assert_close(torch.autograd.grad(loss / rows, trained), torch.autograd.grad(expected, trained))


def test_metrics_are_scikit_learns():
    metrics, labels = pytest.importorskip("sklearn.metrics"), list("abcde")
    true, predicted = ([labels[n] for n in torch.randint(low, low + 3, (50,))] for low in (0, 1))
    ours = label_agreement(true, predicted, labels)
    theirs = metrics.precision_recall_fscore_support(true, predicted, labels=labels, zero_division=0)
    for key, expected in zip(("precision", "recall", "f1"), theirs, strict=False):
        assert [getattr(scores, key) for scores in ours.classes.values()] == pytest.approx(100 * expected)
    assert ours.confusion == metrics.confusion_matrix(true, predicted, labels=labels).tolist()
    assert ours.accuracy == pytest.approx(100 * metrics.accuracy_score(true, predicted))
    assert ours.macro_f1 == pytest.approx(100 * metrics.f1_score(true, predicted, average="macro"))
