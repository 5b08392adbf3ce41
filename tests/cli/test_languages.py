"""Commands on text in other scripts, in files whose names say nothing about it."""

import itertools
import json
import random
import tarfile
import unicodedata
from pathlib import Path

import pytest
import sacrebleu

import cas_lstm_plugins
from cas_lstm_plugins.families.translation.preprocess import preprocess_translation
from cas_lstm_plugins.storage import run_folder

BUYERS = {"लड़का": "少年", "किसान": "農家", "शिक्षक": "先生"}
GOODS = {"सेब": "りんご", "अंडे": "たまご", "आम": "マンゴー"}
THAI_SUBJECTS = ["แมว", "หมา", "เด็ก", "ครู", "นก"]
THAI_VERBS = ["เห็น", "ชอบ", "กลัว", "หา"]


def write(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def purchases(numbers):
    """Hindi and Japanese for 'the boy buys 123 apples'."""
    generator = random.Random(0)
    for number in numbers:
        buyer = generator.choice(list(BUYERS))
        good = generator.choice(list(GOODS))
        yield f"{buyer} {number} {good} खरीदता है।", f"{BUYERS[buyer]}は{number}個の{GOODS[good]}を買う。"


NUMBERS = random.Random(0).sample(range(100, 1000), 440)
PAIRS = {"train": list(purchases(NUMBERS[40:])), "valid": list(purchases(NUMBERS[:20]))}
UNSEEN = list(purchases(NUMBERS[20:40]))


def write_sides(folder, name, pairs):
    return tuple(write(folder / f"{name}-{side}.txt", [pair[side] for pair in pairs]) for side in (0, 1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("purchases")
    return {split: write_sides(folder, split, pairs) for split, pairs in PAIRS.items()}


@pytest.fixture(scope="module")
def purchase_data(files, once):
    return once("purchases", lambda out: preprocess_translation(files, out))


@pytest.fixture(scope="module")
def translator(fit, purchase_data, once):
    flags = ["--warmup-updates", "20", "--max-tokens", "300", "--validate-interval", "10", "--save-interval", "10"]
    return once("buyer", lambda out: fit(out, *flags, data=purchase_data, select_by="bleu", max_epochs=20))


@pytest.fixture
def old_export(tmp_path):
    """A German to English model of version 0.1.0, whose vocabulary has no bytes."""
    with tarfile.open(Path(__file__).parent.parent / "stored" / "format-1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "stored")
    manifests = (tmp_path / "stored").glob("*/export/manifest.json")
    return min(path.parent for path in manifests if json.loads(path.read_bytes())["task"] == "translation")


def test_validation_and_evaluation_give_one_bleu(casctl, translator):
    metrics = json.loads(casctl("evaluate", translator, "--split", "valid", "--beam", 1, "--json").out)
    assert "|tok:char|" in metrics["signature"] and metrics["bleu"] > 90
    assert run_folder.latest(translator).best == pytest.approx(metrics["bleu"], abs=0.01)


def test_numbers_that_training_never_had_are_carried_over(translator):
    translations = cas_lstm_plugins.load(translator).translate([source for source, _ in UNSEEN])
    assert sum(found == target for found, (_, target) in zip(translations, UNSEEN, strict=True)) >= 18


def test_a_paragraph_keeps_all_its_sentences(casctl, translator):
    sources, targets = zip(*PAIRS["train"][:3], strict=True)
    expected = "".join(targets) + "\n"
    assert casctl("translate", translator, stdin=" ".join(sources).encode()).out == expected
    with_bars = " ".join(sources).replace("।", ";").encode()
    assert casctl("translate", translator, "--sentence-ends", ";", stdin=with_bars).out.count("。") == 3
    assert "words may be left out" in casctl("translate", translator, stdin=with_bars).err


def test_bleu_is_sacrebleus_on_references_that_are_not_composed(casctl, translator, tmp_path):
    pairs = [(source, unicodedata.normalize("NFD", target)) for source, target in UNSEEN]
    source, reference = write_sides(tmp_path, "decomposed", pairs)
    data = tmp_path / "data"
    casctl("preprocess", "translation", "--train", source, reference, "--valid", source, reference, "--out", data)
    for text in (["--input", source, "--reference", reference], ["--data", data]):
        done = casctl("evaluate", translator, *text, "--output", tmp_path / "out", "--json")
        translations = (tmp_path / "out").read_text(encoding="utf-8").splitlines()
        untouched, composed = (
            sacrebleu.corpus_bleu(translations, [[target for _, target in form]], tokenize="char").score
            for form in (pairs, UNSEEN)
        )
        assert json.loads(done.out)["bleu"] == untouched < composed
        assert f"BLEU is {composed:.2f}" in done.err


def test_choices_are_printed_stored_and_overridden(casctl, files, tmp_path):
    words = ["preprocess", "translation", "--train", *files["train"], "--valid", *files["valid"], "--out"]
    printed = casctl(*words, tmp_path / "chosen").out
    assert "tokeniser char" in printed and "every script's sentence ends" in printed
    given = json.loads(
        casctl(*words, tmp_path / "given", "--bleu-tokenizer", "zh", "--sentence-ends", "|", "--json").out
    )
    assert (given["bleu_tokenizer"], given["sentence_ends"]) == ("zh", "|")
    assert "Did you mean 'char'" in casctl(*words, tmp_path / "bad", "--bleu-tokenizer", "chars", status=1).err


@pytest.mark.parametrize(
    ("stored", "flag", "expected"), [(None, None, "char"), ("zh", None, "zh"), ("zh", "intl", "intl")]
)
def test_the_task_finds_its_tokeniser_without_casctl(purchase_data, tmp_path, caplog, stored, flag, expected):
    from cas_lstm_plugins.plugin.tasks.translation import CASTranslationConfig, CASTranslationTask

    for path in purchase_data.glob("*.*"):
        if path.name != "manifest.json":
            (tmp_path / path.name).symlink_to(path)
    if stored:
        (tmp_path / "manifest.json").write_text(json.dumps({"languages": ["src", "tgt"], "bleu_tokenizer": stored}))
    inherited = {"train_subset": "train", "dataset_impl": "mmap", "required_seq_len_multiple": 1}
    config = CASTranslationConfig(data=str(tmp_path), eval_bleu=True, eval_bleu_tokenizer=flag, **inherited)
    with caplog.at_level("INFO", "cas_lstm_plugins.plugin.tasks.translation"):
        CASTranslationTask.setup_task(config).load_dataset("valid")
    assert f"BLEU tokeniser: {expected}" in caplog.text


def test_an_old_model_names_what_it_cannot_write_and_scores_by_the_references(casctl, old_export, tmp_path):
    source, reference = write_sides(tmp_path, "new", [("Ich hoffe.", "我希望如此ж。")] * 3)
    sides = ["--train", source, reference, "--valid", source, reference]
    made = casctl("preprocess", "translation", *sides, "--vocab-from", old_export, "--out", tmp_path / "data")
    evaluated = casctl("evaluate", old_export, "--input", source, "--reference", reference)
    for done in (made, evaluated):
        assert "can never write" in done.err and "'ж', '。', '如'" in done.err
    assert "|tok:zh|" in evaluated.out


def test_a_saved_bleu_that_cut_chinese_at_spaces_is_made_again(casctl, old_export, tmp_path):
    source, reference = write_sides(tmp_path, "new", [("Ich hoffe.", "我希望如此。")] * 3)
    sides = ["--train", source, reference, "--valid", source, reference, "--source-lang", "de", "--target-lang", "en"]
    casctl("preprocess", "translation", *sides, "--out", tmp_path / "data")
    run = old_export.with_name("run")
    words = ["evaluate", run, "--data", tmp_path / "data", "--save", "zh"]
    casctl(*words)
    saved = run / run_folder.EVALUATIONS / "zh.json"
    current = saved.read_bytes()
    assert b"|tok:zh|" in current
    saved.write_bytes(current.replace(b"|tok:zh|", b"|tok:13a|"))
    casctl(*words)
    assert saved.read_bytes() == current


def test_a_vocabulary_of_another_language_warns(casctl, purchase_data, tmp_path):
    sides = write_sides(tmp_path, "greek", [("καλημέρα φίλε", "доброе утро")] * 3)
    words = ["--train", *sides, "--valid", *sides, "--vocab-from", purchase_data, "--out", tmp_path / "data"]
    warnings = casctl("preprocess", "translation", *words).err
    assert "tokens in the 'train' split are unknown" in warnings and "never write" not in warnings


@pytest.mark.slow
def test_fine_tuning_learns_to_write_a_new_character(casctl, translator, tmp_path):
    pairs = [(source, target.replace("買う", "贖う")) for source, target in PAIRS["train"]]
    sides = write_sides(tmp_path, "new", pairs)
    data = tmp_path / "data"
    casctl("preprocess", "translation", "--train", *sides, "--valid-size", 9, "--vocab-from", translator, "--out", data)
    words = ["--arch", "cas_lstm_tiny", "--init-from", translator, "--out", tmp_path / "run", "--max-epochs", 6]
    casctl("train", data, *words, "--", "--warmup-updates", 10, "--max-tokens", 300)
    assert casctl("translate", tmp_path / "run", stdin=pairs[0][0].encode()).out == f"{pairs[0][1]}\n"


@pytest.fixture
def reviews(tmp_path):
    """Japanese reviews, no two alike, whose label depends on one word."""
    things = ["映画", "料理", "部屋", "音楽", "本", "店"]
    times = ["今日の", "昨日の", "先週の", "あの", "この"]
    opinions = {"最高": "good", "素敵": "good", "最悪": "bad", "退屈": "bad"}
    rows = [
        f"{time}{thing}は{word}でした。,{opinions[word]}"
        for time, thing, word in itertools.product(times, things, opinions)
    ]
    return write(tmp_path / "reviews.csv", ["text,label", *rows])


@pytest.fixture
def thai(tmp_path):
    """Each of 100 sentences once, so that cut at spaces no two share a word."""
    lines = ["".join(words) for words in itertools.product(THAI_SUBJECTS, THAI_VERBS, THAI_SUBJECTS)]
    random.Random(0).shuffle(lines)
    return write(tmp_path / "running.txt", lines)


def test_a_classifier_cuts_unspaced_text_or_warns(casctl, reviews, tmp_path):
    words = ["preprocess", "classification", "--train", reviews, "--out"]
    chosen = casctl(*words, tmp_path / "chosen")
    assert "(--tokenizer characters)" in chosen.out and "unknown" not in chosen.err
    preprocessed = casctl(*words, tmp_path / "words", "--tokenizer", "nltk")
    planned = casctl(
        "train", tmp_path / "words", "--arch", "cas_classifier_tiny", "--out", tmp_path / "run", "--dry-run"
    )
    for done in (preprocessed, planned):
        assert "100% of the tokens in the 'valid' split" in done.err and "--tokenizer characters" in done.err


def test_a_language_model_cuts_unspaced_text_or_warns(casctl, thai, tmp_path):
    words = ["preprocess", "lm", "--train", thai, "--valid-size", 10, "--out"]
    chosen = casctl(*words, tmp_path / "chosen")
    assert "(--unit char)" in chosen.out and "unknown" not in chosen.err
    warnings = casctl(*words, tmp_path / "words", "--unit", "word").err
    assert "100% of the tokens in the 'valid' split" in warnings and "--unit subword, char or byte" in warnings


def test_stored_models_warn_of_text_that_they_do_not_know(casctl, old_export, thai, tmp_path):
    manifests = {path.parent: json.loads(path.read_bytes()) for path in old_export.parents[1].glob("*/export/*.json")}
    classifier = min(path for path, manifest in manifests.items() if manifest["task"] == "classification")
    word_model = min(
        path for path, manifest in manifests.items() if (manifest["task"], manifest.get("unit")) == ("lm", "word")
    )
    labelled = write(tmp_path / "a.csv", ["text,label", f"แมวเห็นนก,{manifests[classifier]['labels'][0]}"])
    for words in (["classify", classifier, "--input", thai], ["evaluate", classifier, "--input", labelled]):
        assert "--tokenizer characters" in casctl(*words).err
    assert "100% of the tokens in this text" in casctl("evaluate", word_model, "--input", thai).err


@pytest.mark.slow
def test_a_classifier_learns_japanese_with_default_options(casctl, reviews, tmp_path):
    casctl("preprocess", "classification", "--train", reviews, "--test-size", 20, "--out", tmp_path / "data")
    casctl("train", tmp_path / "data", "--arch", "cas_classifier_tiny", "--out", tmp_path / "run")
    metrics = json.loads(casctl("evaluate", tmp_path / "run", "--json").out)
    assert metrics["unknown"] == 0 and metrics["accuracy"] >= 95


@pytest.mark.slow
def test_a_language_model_learns_thai_and_writes_it_without_spaces(casctl, thai, tmp_path):
    lines = thai.read_text(encoding="utf-8").splitlines()
    text = write(tmp_path / "more.txt", lines * 10)
    casctl("preprocess", "lm", "--train", text, "--valid", thai, "--out", tmp_path / "data")
    casctl("train", tmp_path / "data", "--arch", "mogrifier_lm_tiny", "--out", tmp_path / "run", "--max-updates", 150)
    metrics = json.loads(casctl("evaluate", tmp_path / "run", "--each-line", "--json").out)
    # The validation text is each of the 100 sentences once, so no model can do better than this.
    best_possible = 100 ** (100 / metrics["tokens"])
    assert metrics["unit"] == "char" and best_possible <= metrics["perplexity"] < 1.3 * best_possible
    written = casctl("generate", tmp_path / "run", "--temperature", 0, stdin="แมว".encode()).out
    assert written.strip() in lines
