import gzip
import json

import pytest
from fairseq.data import Dictionary
from fairseq.data.data_utils import load_indexed_dataset

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.text.files.segments import read_pairs

ODD = ("ein </s> <unk>\tund\u2028<pad> 8\u00a01/2", "a </s> <unk> and <pad> 8\u00a01/2")
FAULTY = [("", "blank"), ("Hund " * 60, "dog " * 60), ("Hund", "dog " * 30), ("leer", " ")]


def as_fairseq_reads(folder, split, language):
    dictionary = Dictionary.load(str(folder / f"dict.{language}.txt"))
    rows = load_indexed_dataset(str(folder / f"{split}.de-en.{language}"), dictionary)
    assert all(row[-1] == dictionary.eos() for row in rows)
    return [dictionary.string(row, "sentencepiece") for row in rows]


def test_only_training_pairs_are_dropped_and_fairseq_reads_the_rest_back(corpus, write_pairs, tmp_path, caplog):
    good = list(read_pairs(*corpus["train"]))
    files = write_pairs(tmp_path / "all", [*FAULTY, ODD, *good])
    report = preprocess_translation(
        {"train": files, "valid": files}, tmp_path / "out", TranslationOptions(max_length=50)
    ).splits
    lines = {reason: dropped["first_lines"] for reason, dropped in report["train"].dropped.items()}
    assert lines == {"empty": [1, 4], "too_long": [2], "ratio": [3]}
    assert all(f"{path}, line 5: a no-break space" in caplog.text for path in files)
    assert (report["train"].kept, report["valid"].kept) == (1501, 1505)
    stored = list(zip(*(as_fairseq_reads(tmp_path / "out", "train", side) for side in ("de", "en")), strict=True))
    assert stored == [(ODD[0].replace("\t", " ").replace("\u2028", " "), ODD[1]), *good]
    assert len(as_fairseq_reads(tmp_path / "out", "valid", "de")) == 1505
    assert (tmp_path / "out/text/valid.de").read_bytes() == files[0].read_bytes()


def test_the_way_a_file_was_saved_changes_nothing(corpus, data, tmp_path):
    def resave(path):
        other = tmp_path / f"{path.name}.gz"
        other.write_bytes(gzip.compress(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-16")))
        return other

    splits = {name: tuple(map(resave, paths)) for name, paths in corpus.items()}
    assert preprocess_translation(splits, tmp_path / "out", TranslationOptions(vocab_size=700)) == read_manifest(
        data, DataManifest
    )


def test_a_small_sample_still_covers_every_character(corpus, tmp_path):
    report = preprocess_translation(corpus, tmp_path / "out", TranslationOptions(subword_sample=3, max_ratio=0)).splits
    assert report["train"].unknown == [0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"train": (c["train"][0], c["valid"][1])}, "1500 lines but .* 40"),
        (lambda c: {"test": c["test"][::-1]}, "opposite order"),
        (lambda c: {"train1": c["test"]}, "cannot be called"),
        (lambda c: {"valid": (c["valid"][0].with_name("no.de"), c["valid"][1])}, "does not exist"),
    ],
)
def test_refusals_leave_nothing(corpus, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        preprocess_translation(corpus | change(corpus), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_no_usable_pair(corpus, write_pairs, tmp_path):
    with pytest.raises(UserError, match="No training pair"):
        preprocess_translation(corpus | {"train": write_pairs(tmp_path / "a", FAULTY[:1])}, tmp_path / "out")
    with pytest.raises(UserError, match="Raise --max-length"):
        preprocess_translation(corpus, tmp_path / "out", TranslationOptions(max_length=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "Upgrade"), ({"kind": "other"}, "damaged"), ({"format_version": None}, "damaged")],
)
def test_manifests_that_cannot_be_read(data, tmp_path, change, message):
    (tmp_path / "manifest.json").write_text(json.dumps(read_manifest(data, DataManifest).to_json() | change))
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path, DataManifest)
