import gzip
import json
import pickle
from collections import Counter

import openpyxl
import pyarrow.parquet
import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis.suites.pairs import PairColumns
from cas_lstm_plugins.analysis.suites.reading import all_items, read_suites
from cas_lstm_plugins.corpora.downloads import conversions
from cas_lstm_plugins.corpora.downloads.download import download

PAIRS = [("The dog runs, fast.", "The dog run, fast."), ("Zoë sees it.", "Zoë see it.")]


def read(*paths, **options):
    return all_items(read_suites(paths, **options))


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def suite(**changes):
    regions = [{"region_number": 2, "content": " runs "}, {"region_number": 1, "content": "it"}]
    item = {"item_number": 7, "conditions": [{"condition_name": "a", "regions": regions}]}
    return json.dumps({"predictions": [{"formula": "(2;%a%) > 0"}], "items": [item]} | changes, indent=1)


@pytest.mark.parametrize(
    ("name", "header", "row", "encoding"),
    [
        ("mine.tsv", "good\tbad\n", "{0}\t{1}\n", "utf-8"),
        ("mine.csv", "ID,Ungrammatical,Grammatical\r\n", '1,"{1}","{0}"\r\n', "utf-8-sig"),
        ("mine.csv", "sentence_good;sentence_bad\n\n", "{0};{1}\n", "utf-16"),
        ("mine.jsonl", "", '{{"bad": "{1}", "good": "{0}"}}\n', "utf-8"),
    ],
)
def test_a_users_table_as_people_save_it(tmp_path, name, header, row, encoding):
    path = written(tmp_path / name, header + "".join(row.format(*pair) for pair in PAIRS), encoding)
    items = read(path, path)
    assert [(item.good, item.bad) for item in items] == PAIRS and {item.suite for item in items} == {"mine"}


def test_a_table_with_no_header_needs_its_columns_named(tmp_path):
    path = written(tmp_path / "mine.tsv", "".join(f"{bad}\t{good}\n" for good, bad in PAIRS))
    with pytest.raises(UserError, match="which sentence is the good one"):
        read(path)
    assert [(item.good, item.bad) for item in read(path, columns=PairColumns(good="2", bad="1"))] == PAIRS


def test_judgements_are_not_text_and_files_of_one_name_stay_apart(tmp_path, caplog):
    for folder, row in (("one", "1,He is.,* He are."), ("two", "2,is,??are")):
        (tmp_path / folder).mkdir()
        written(tmp_path / folder / "pairs.csv", f"uid,good,bad\n{row}\n")
    assert [(item.suite, item.bad) for item in read(tmp_path)] == [("one/pairs", "He are."), ("two/pairs", "are")]
    assert caplog.text.count("has single words") == 1


def test_the_published_forms(tmp_path):
    record = {"sentence_good": "a b", "sentence_bad": "b a", "UID": "u", "linguistics_term": "s-selection"}
    (tmp_path / "u.jsonl.gz").write_bytes(gzip.compress(json.dumps(record).encode()))
    written(tmp_path / "filler-gap-wh_question_object.txt", "b a\na b\n")
    written(tmp_path / "simple_npi_inanim.tsv", "past\tno a\tthe no a\tthe a\n")
    written(tmp_path / "own.json", suite())
    zorro, own, *npi, blimp = read(tmp_path)
    assert (blimp.benchmark, blimp.suite, blimp.phenomenon) == ("BLiMP", "u", "argument_structure")
    assert (zorro.good, zorro.bad, zorro.phenomenon) == ("a b", "b a", "filler-gap")
    assert [(item.good, item.bad) for item in npi] == [("no a", "the no a"), ("no a", "the a"), ("the no a", "the a")]
    assert {item.suite for item in npi} == {"simple_npi"}
    assert list(own.conditions["a"].items()) == [(1, "it"), (2, "runs")]


def test_every_suite_below_a_folder_is_read_and_every_other_file_is_named(tmp_path, caplog):
    others = {
        "README.txt": "Pairs.\n",
        "b/notes.txt": 'Paare, "neu\n"a"b, c\n',
        "b/times.csv": "id,ms\n1,2\n",
        "x.R": "",
    }
    for name, text in {**others, ".git/HEAD": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written(tmp_path / name, text)
    with pytest.raises(UserError, match=r"notes\.txt"):
        read(tmp_path)

    suites = ["a/x/pairs.tsv", "b/x/pairs.tsv", "b/twin.tsv", "b/twin.txt", "pairs.tsv", "pilot.tsv"]
    for name in suites:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        written(tmp_path / name, "good\tbad\na b\tb a\n")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for columns in (PairColumns(), PairColumns(good="good", bad="bad")):
        caplog.clear()
        found = sorted(item.suite for item in read(tmp_path, columns=columns))
        assert found == ["a/x/pairs", "b/x/pairs", "pairs", "pilot", "twin.tsv", "twin.txt"]
        assert all(name in caplog.text for name in others) and "HEAD" not in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "good\tbad\na b\tb a\nc d\t\n", "line 3: the bad sentence is missing"),
        ("a.tsv", "good\tbad\n", "has no items"),
        ("a.tsv", "", "has no items"),
        ("irregular-verb.txt", "a\nb\nc\n", "come in pairs"),
        ("prep_anim.tsv", "sing_MS_MV\ta b\tb a\nsing_MS_MV\ta b\n", "line 2: give a subcase"),
        ("a.json", suite()[:-20], "not valid JSON"),
        ("a.json", suite(predictions=[{"formula": "(2;%b%) > 0"}]), "item 7: has no condition 'b'"),
        ("a.json", suite(predictions=[{"formula": "(3;%a%) > 0"}]), "item 7: 'a' has no region 3"),
        ("a.json", suite(predictions=[]), "has no prediction"),
        ("a.json", suite(items=[{}]), "lacks the key 'conditions'"),
        ("a.json", suite(meta={"metric": "mean"}), "metric 'mean'"),
    ],
    ids=lambda value: value[:16],
)
def test_a_faulty_suite_is_refused_even_in_a_folder(tmp_path, name, text, message):
    written(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("name", ["blimp", "syntaxgym", "marvin-linzen", "zorro"])
def test_each_downloaded_stand_in_is_read_as_its_benchmark(tmp_path, name, caplog):
    download(name, tmp_path / name, stand_in=True, head=4)
    [benchmark] = {item.benchmark for item in read(tmp_path / name)}
    assert benchmark.lower().replace(" and ", "-") == name and not caplog.text


def test_marvin_and_linzens_pickles_become_rows_and_run_no_code(tmp_path):
    path = tmp_path / "vp_coord.tsv"
    path.write_bytes(pickle.dumps({"sing_MS_MV": [("a b", "b a")]}, protocol=0))
    conversions.unpickle_suites(tmp_path)
    conversions.unpickle_suites(tmp_path)
    assert path.read_text() == "sing_MS_MV\ta b\tb a\n"
    path.write_bytes(pickle.dumps(Counter()))
    with pytest.raises(UserError, match="not a table of sentences"):
        conversions.unpickle_suites(tmp_path)


def test_childes_is_split_by_transcript_and_given_punctuation(tmp_path):
    header = "id,gloss,type,transcript_id\n"
    rows = [f"{n},thank_you {n},{kind},{n}\n" for n in range(40) for kind in ("question", "imperative_emphatic")]
    joined = [header, *rows[:10], header, *rows[10:], "1,xxx there,declarative,39\n", '2,"well, yes",trail off,39\n']
    written(tmp_path / conversions.UTTERANCES, "".join(joined))
    conversions.split_utterances(tmp_path)
    text = {path.stem: path.read_text().splitlines() for path in tmp_path.iterdir()}
    assert text["valid"] == ["thank you 19?", "thank you 19!"] and len(text["train"]) == 76
    assert text["test"] == ["thank you 39?", "thank you 39!", "well, yes."]


def test_all_of_syntaxgym_parses(shared):
    items = read(shared / "data/syntaxgym")
    formulas = {item.suite: len(item.formulas) for item in items}
    assert (len(items), len(formulas), formulas["fgd_hierarchy"], formulas["nn-nv-rpl"]) == (842, 34, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "suites", "phenomena"), [("blimp", 67, 12), ("zorro", 23, 13), ("marvin-linzen", 15, 5)]
)
def test_the_published_pairs_are_all_read(shared, name, suites, phenomena):
    items = read(shared / "data" / name)
    assert len({item.suite for item in items}) == suites and len({item.phenomenon for item in items}) == phenomena


def test_markdown_workbooks_and_parquet_hold_pairs_too(tmp_path):
    written(
        tmp_path / "a.md", "| good | bad |\n|:---|---:|\n" + "".join(f"| {good} | {bad} |\n" for good, bad in PAIRS)
    )
    workbook = openpyxl.Workbook()
    for row in [("good", "bad"), *PAIRS]:
        workbook.active.append(row)
    workbook.save(tmp_path / "b.xlsx")
    records = [{"good": good, "bad": bad} for good, bad in PAIRS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "c.parquet")
    written(tmp_path / "d.json", json.dumps(records, indent=1))
    found = [(item.suite, item.good, item.bad) for item in read(tmp_path)]
    assert found == [(name, *pair) for name in "abcd" for pair in PAIRS]
