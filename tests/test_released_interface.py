"""Whatever was released is still there. Additions pass, and removals and incompatible changes fail."""

import json

import pytest

from tools.record_interface import STORED, TESTS, describe_interface, describe_signature, load_stored_models

RECORDS = sorted(STORED.glob("interface-*.json"))
# Defaults that gave wrong results on some text, and are now chosen from the text.
NOW_CHOSEN = {("casctl preprocess classification", "--tokenizer", "default")}


def breaks(released, current):
    """Yields a sentence for each way in which `current` would fail a user of `released`."""
    for heading, old_entries in released.items():
        if heading not in current:
            yield f"{heading} is gone"
            continue
        entries = current[heading]
        for name, old_properties in old_entries.items():
            if name not in entries:
                yield f"{heading}: {name} is gone"
                continue
            for key, old in old_properties.items():
                new = entries[name].get(key)
                became_optional = key == "required" and not new
                if new != old and not became_optional and (heading, name, key) not in NOW_CHOSEN:
                    yield f"{heading}: {name} had {key} {old}, and now has {new}"
        for name, properties in entries.items():
            if name not in old_entries and properties.get("required"):
                yield f"{heading}: {name} is new and required"


@pytest.fixture(scope="module")
def models():
    return load_stored_models()


@pytest.fixture(autouse=True)
def _nothing_to_compile(monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "torch")


def test_every_release_still_holds(models):
    assert RECORDS
    current = describe_interface(models, TESTS.parent / "recipes")
    found = [
        f"{path.stem}: {problem}" for path in RECORDS for problem in breaks(json.loads(path.read_bytes()), current)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, c=2, e=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_compatible_changes_pass(changed, is_compatible):
    released = {"f": describe_signature(lambda a, b=1, *, c=2: None)}
    assert (not list(breaks(released, {"f": describe_signature(changed)}))) == is_compatible
    assert list(breaks(released, {})) == ["f is gone"]


# A signature shows neither the keywords behind **options nor the fields of a result, so these tests call the methods.


def test_a_translation_model_takes_its_keywords_and_gives_its_fields(models):
    model = models["translation model"]
    options = {"beam": 2, "length_penalty": 0.5, "batch_size": 1, "max_length": 50}
    [text] = model.translate(["Ich"], **options)
    [[best, _]] = model.nbest(["Ich"], 2, **options)
    [scored] = model.score(["Ich"], ["I"], **options)
    assert (best.text, scored.text) == (text, "I")
    for result in (best, scored):
        assert result.score == pytest.approx(result.log_prob / result.tokens**0.5)


def test_a_language_model_takes_its_keywords_and_gives_its_fields(models):
    model = models["language model"]
    options = {"max_tokens": 3, "temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, "batch_size": 1}
    assert [text[0] for text in model.generate(["I"], samples=2, **options)] == ["I", "I"]
    [line] = model.score(["I hope"], batch_size=1, continuous=True)
    assert line.text == "I hope"
    assert line.unknown <= line.tokens == len(line.pieces) == len(line.surprisals)
    assert line.log_prob < 0


def test_a_classifier_takes_its_keywords_and_gives_its_fields(models):
    model = models["classifier"]
    [row] = model.classify(["I hope"], batch_size=1)
    assert list(row.probabilities) == model.labels
    assert row.label == max(model.labels, key=row.probabilities.get)
    assert row.unknown <= row.tokens == 2
    assert len(model.embed(["I hope", "I"], batch_size=1)) == 2
