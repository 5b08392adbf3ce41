"""Copies, overlap between splits, holding out, and sides that slip."""

import json
import lzma
import random
import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.text.copies import Fingerprints, TrainingText, hold_out, warn_of_overlap
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.slips import find_slips, warn_of_slips


def held_out(lines, valid_size, test_size=None, **options):
    return hold_out({"train": lines}, lambda line: [line], valid_size=valid_size, test_size=test_size, **options)


def overlap(training, other, running_text=False):
    return TrainingText(Fingerprints(zip(training)), running_text).overlap(Fingerprints(zip(other)))


def sentence(number):
    return f"Señora Núñez didn't pay the fine number {number}."


def forms_of(text):
    respaced = text.replace(" ", " \u00a0").replace(".", " .").replace("'", "\u2019")
    return [text, text.upper(), unicodedata.normalize("NFD", text), respaced]


def talk(count, seed):
    """Running text: half stock phrases and blank lines, and half lines that never recur."""
    draw = random.Random(seed)
    return [draw.choice(["yes .", "no .", "", *[sentence(f"{seed}-{n}")] * 3]) for n in range(count)]


def test_held_out_rows_are_the_end_or_a_seeded_sample():
    rows = [f"{n:02}" for n in range(100)]
    assert held_out(rows, 5, 0.1) == {"train": rows[:85], "valid": rows[85:90], "test": rows[90:]}
    sample = held_out(rows, 5, 0.1, method="random", seed=3)
    assert len(sample["valid"]) == 5 and sample["test"] != rows[90:]
    assert held_out(rows, 20, 0.1, method="random", seed=3)["test"] == sample["test"]
    assert held_out(rows, 5, 0.1, method="random", seed=4)["test"] != sample["test"]
    with pytest.raises(UserError, match="nothing to take"):
        held_out(rows, None, method="random")
    with pytest.raises(UserError, match="has 1 different texts"):
        held_out(forms_of(sentence(1)), 1)


@given(st.lists(st.integers(0, 30), max_size=80), st.sampled_from(["end", "random"]), st.integers(1, 6))
def test_every_row_goes_to_one_split_with_its_copies_and_training_keeps_every_label(repeats, method, size):
    rows = [(place, n, forms_of(sentence(n))[place % 4]) for place, n in enumerate([*repeats, *range(20)])]
    options = {"valid_size": size, "test_size": size, "method": method, "label": lambda row: str(row[1] % 5)}
    splits = hold_out({"train": rows}, lambda row: row[2:], **options)
    assert sorted(row for split in splits.values() for row in split) == rows
    assert all(split and split == sorted(split) for split in splits.values())
    assert sum(len({n for _, n, _ in split}) for split in splits.values()) == len({n for _, n, _ in rows})
    assert len({n % 5 for _, n, _ in splits["train"]}) == 5


def test_a_text_with_many_copies_does_not_fill_a_split():
    lines = [*map(sentence, range(200)), *["Applause"] * 30]
    assert held_out(lines, 40)["valid"] == lines[160:200]


def test_running_text_stays_whole_unless_it_is_there_twice():
    lines = talk(1000, seed=0)
    assert held_out(lines, 100, running_text=True) == {"train": lines[:900], "valid": lines[900:]}
    quoted = held_out([sentence("x"), *lines, sentence("x")], 100, running_text=True)
    assert Counter(quoted["valid"])[sentence("x")] == 2 and quoted["train"] == lines[:902]
    twice = held_out(lines * 2, 100, running_text=True)
    assert not overlap(twice["train"], twice["valid"]).in_training


def test_overlap_counts_copies_in_any_form_and_no_blank_line():
    found = overlap([sentence(1), ""], [*forms_of(sentence(1)), sentence(2), sentence(1).replace("ñ", "n"), " "])
    assert (found.in_training, found.rows, found.is_large) == (4, 6, True)


def test_stock_phrases_are_no_leak_in_running_text():
    training = talk(2000, seed=0)
    usual = overlap(training, talk(200, seed=1), running_text=True)
    assert usual.in_training > 0.3 * usual.rows and not usual.is_large
    assert overlap(training, talk(200, seed=1)).is_large
    assert overlap(training, training[:200], running_text=True).is_large
    names = [f"name{n}" for n in range(500)]
    assert overlap(names, names[:50], running_text=True).is_large


def test_preprocessing_reports_a_repeated_source(casctl, write_pairs, tmp_path):
    pairs = [(sentence(n), f"La multa número {n} quedó sin pagar.") for n in range(60)]
    train = write_pairs(
        tmp_path / "train", [*pairs[:50], *((source, "Otra cosa, dicha así.") for source, _ in pairs[:50])]
    )
    test = write_pairs(tmp_path / "test", [(source.upper(), "Nada.") for source, _ in pairs[44:]])
    words = ["--train", *train, "--test", *test, "--valid-size", 10, "--hold-out", "random", "--seed", 2]
    done = casctl("preprocess", "translation", *words, "--out", tmp_path / "data")
    held = (tmp_path / "data/text/valid.de").read_text(encoding="utf-8").splitlines()
    leaked = sum(source not in held for source, _ in pairs[44:50])
    assert f"test {leaked} of 16" in done.out and "valid 0 of 10" in done.out and "kept: 45." in done.out
    assert "'test' split overlaps" in done.err and "'valid' split overlaps" not in done.err


def test_a_run_remembers_the_overlap_of_its_data(casctl, fit, tmp_path, caplog):
    rows = [{"text": form, "label": n % 2} for n in range(40) for form in forms_of(sentence(n))]
    (table := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    casctl("preprocess", "classification", "--train", table, "--test", table, "--out", tmp_path / "data")
    fit(tmp_path / "run", data=tmp_path / "data", arch="cas_classifier_tiny", max_updates=1)
    remembered = read_manifest(tmp_path / "run", RunManifest).overlap
    assert remembered == read_manifest(tmp_path / "data", DataManifest).overlap
    caplog.clear()
    for split in ("valid", "test", None):
        warn_of_overlap(remembered, split)
    [warning] = caplog.messages
    assert "'test' split" in warning and "144 of its 160" in warning


def lengths(count, seed=0, ratio=1.2, spread=0.5):
    draw = random.Random(seed)
    source = [round(draw.lognormvariate(4.3, spread)) for _ in range(count)]
    return source, [max(1, round(draw.gauss(ratio * length, ratio * length**0.5))) for length in source]


@pytest.mark.parametrize("ratio", [0.3, 1.2])
@pytest.mark.parametrize(
    ("count", "first", "last", "offset"),
    [(400, 100, 400, 1), (400, 0, 400, 2), (400, 0, 400, 40), (3000, 1500, 1600, 3), (45_000, 9000, 40_000, 25)],
)
def test_a_slip_is_found_where_it_begins_and_ends(count, first, last, offset, ratio):
    source, target = lengths(count, ratio=ratio)
    target[first:last] = target[first + offset : last] + target[first : first + offset]
    for sides, expected in (((source, target), -offset), ((target, source), offset)):
        [slip] = find_slips(*sides)
        assert abs(slip.first - first) <= 10 + offset and abs(slip.last - last) <= 15 + offset
        assert slip.offset == expected


def test_a_shuffled_stretch_is_found():
    source, target = lengths(2000)
    target[700:900] = random.Random(0).sample(target[700:900], 200)
    [slip] = find_slips(source, target)
    assert abs(slip.first - 700) < 15 and abs(slip.last - 900) < 15 and slip.offset is None


def test_sides_in_step_draw_no_warning():
    source, target = lengths(5000)
    by_length = [list(side) for side in zip(*sorted(zip(source, target, strict=True), key=lambda p: p[0]), strict=True)]
    draw = random.Random(0)
    word_list = [[draw.randint(3, 12) for _ in range(2000)] for _ in range(2)]
    for more_source, more_target in (([], []), by_length, word_list, lengths(2000, 1, ratio=0.4), ([0] * 99, [0] * 99)):
        assert not find_slips(source + more_source, target + more_target)
    assert not find_slips(source, lengths(5000, seed=2)[1])  # as in summaries or replies
    assert not any(find_slips(source[:count], target[:count]) for count in range(40))


def test_a_slip_is_named_with_its_files_and_line(casctl, write_pairs, tmp_path, caplog):
    sources, targets = (["wort " * (length // 5) + "." for length in side] for side in lengths(300))
    targets.insert(120, targets.pop())
    warn_of_slips(sources, targets, "the references")
    assert "the references seem to fall out of step near line 12" in caplog.text
    files = write_pairs(tmp_path / "train", list(zip(sources, targets, strict=True)))
    words = ["--train", *files, "--valid-size", 9, "--hold-out", "random", "--out", tmp_path / "data"]
    warnings = casctl("preprocess", "translation", *words).err
    assert "train.de and" in warnings and "near line 12" in warnings and "1 line too late), to the end" in warnings


def test_of_the_real_parallel_text_only_iwslts_test_set_slips(shared):
    found = {}
    for german in (shared / "data").rglob("*.de.gz"):
        sides = (german, german.with_name(german.name.replace(".de.gz", ".en.gz")))
        found[german.relative_to(shared).as_posix()] = find_slips(*(list(map(len, read_lines(side))) for side in sides))
    assert len(found) > 15 and [name for name, slips in found.items() if slips] == ["data/iwslt14/test.de.gz"]


def test_real_running_text_has_no_large_overlap(shared):
    with lzma.open(shared / "data/childes/utterances.tsv.xz", "rt") as file:
        childes = [line.rstrip("\n").rpartition("\t")[2] for line in file][:60_000]
    assert not overlap(childes[:-5000], childes[-5000:], running_text=True).is_large
    assert overlap(childes, childes[-5000:], running_text=True).is_large
    for name in ("ptb/ptb.{}.txt.gz", "wikitext-2/wiki.{}.tokens.gz"):
        training, test = (read_lines(shared / "data" / name.format(split)) for split in ("train", "test"))
        assert not overlap(training, test, running_text=True).is_large
