import pytest
from fairseq.data import Dictionary, data_utils

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.lm.preprocess_cfl import CFLOptions, preprocess_cfl
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.text.vocabularies.units import WordForm, prepare

AWKWARD = ["a </s> b <s> <pad> \\</s> c", "", " 8\u00a01/2  x\ry #fairseq:overwrite ", "é\u2028ü 12 \\ ▁"]


def stored(folder, manifest, split):
    """A split's text, as stock fairseq would read it."""
    dictionary, vocabulary = Dictionary.load(str(folder / "dict.txt")), data_folder.load_vocabulary(folder, manifest)
    assert dictionary.symbols == vocabulary.pieces
    rows = [row.tolist() for row in data_utils.load_indexed_dataset(str(folder / split), dictionary)]
    assert all(row.index(dictionary.eos()) == len(row) - 1 and dictionary.pad() not in row for row in rows)
    return [prepare(vocabulary.surface(row[:-1]), manifest.unit) for row in rows]


def make(folder, train, valid=None, vocab_from=None, **options):
    folder.mkdir(exist_ok=True)
    for name, lines in (("train", train), ("valid", valid or train)):
        (folder / name).write_bytes("".join(f"{line}\n" for line in lines).encode())
    splits = {name: folder / name for name in ("train", "valid")}
    return folder / "data", preprocess_lm(splits, folder / "data", LMOptions(**options), vocab_from)


@pytest.mark.parametrize("unit", ["word", "char", "byte", "subword"])
def test_awkward_text_comes_back(tmp_path, unit):
    folder, manifest = make(tmp_path, AWKWARD, unit=unit)
    assert stored(folder, manifest, "train") == stored(folder, manifest, "valid") == [prepare(x, unit) for x in AWKWARD]
    data_folder.verify(folder, manifest)


def test_words_keep_subword_markers_and_character_prompts_their_last_space(tmp_path):
    assert stored(*make(tmp_path, ["▁the the"]), "train") == ["▁the the"]
    assert [WordForm().prepare_prompt(text, "char") for text in ("a  b \t", " ", "a")] == ["a b ", "", "a"]


def test_rare_and_unseen_words_are_unknown(tmp_path):
    train = ["a a a b b c <unk>", "a " * 9]
    folder, manifest = make(tmp_path / "one", train, ["c b new"], min_count=2, max_length=8)
    assert stored(folder, manifest, "train") == ["a a a b b <unk> <unk>"]
    assert manifest.splits["train"].dropped == {"too_long": {"lines": 1, "first_lines": [2]}}
    assert manifest.splits["valid"].unknown == [2]
    assert stored(*make(tmp_path / "two", train, ["a b"], vocab_size=5), "valid") == ["a <unk>"]
    assert make(tmp_path / "three", ["c b"], vocab_from=folder)[1].vocabulary == manifest.vocabulary
    with pytest.raises(UserError, match="word vocabulary"):
        make(tmp_path / "four", train, vocab_from=folder, unit="char")


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["", " "], {}, "only blank lines"),
        (["a b"], {"unit": "words"}, "'word'"),
        (["a b"], {"subword_sample": 9, "unit": "word"}, "need --unit subword"),
        (["a b"], {"unit": "byte", "encoding": "cp1252"}, "--encoding"),
        (["a b"], {"max_length": 1}, "Raise --max-length"),
        (["a b"], {"min_count": 2}, "Lower --min-count"),
        (["a b"], {"unit": "byte", "vocab_size": 9}, "every byte"),
        (["a" * 1_000_001], {"unit": "byte"}, "longer than 1 MB"),
    ],
)
def test_refusals_leave_nothing(tmp_path, lines, options, message):
    with pytest.raises(UserError, match=message):
        make(tmp_path, lines, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train", "valid"]


@pytest.mark.parametrize(
    ("line", "options", "unit"),
    [
        ("It rained, so we stayed in.", {}, "subword"),
        ("Il pleut ; nous restons ici. Et toi ?", {}, "subword"),
        ("बारिश हो रही है।", {}, "subword"),
        ("A paragraph on one line. " * 300, {}, "subword"),
        ("It rained , so Ann &apos;s dog stayed in .", {}, "word"),
        ("mr. li sold N shares of u.s. steel", {}, "word"),
        ("what's that", {}, "word"),
        ("what's that", {"subword_algorithm": "unigram"}, "subword"),
        ("It rained, so we stayed in.", {"split_punctuation": True}, "word"),
        ("It rained, so we stayed in.", {"min_count": 2}, "word"),
        ("今天下雨。", {}, "char"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_default_unit_suits_the_text(tmp_path, line, options, unit):
    manifest = make(tmp_path, [line] * 2, lines=True, **options)[1]
    assert manifest.unit == manifest.settings["unit"] == unit


@pytest.mark.parametrize(
    ("line", "capitals", "form"),
    [
        ("iyi bir kırık", "İYİ BİR KIRIK", "lowercase+fold-case"),  # noqa: RUF001
        ("die große straße", "DIE GROSSE STRASSE", "lowercase+fold-case"),
        ("ένας καλός φίλος", "ΕΝΑΣ ΚΑΛΟΣ ΦΙΛΟΣ", "lowercase+fold-case"),
        ("un café", "UN CAFÉ", "lowercase"),
    ],
)
def test_lowercase_reads_capitals_as_the_same_words(tmp_path, line, capitals, form):
    folder, manifest = make(tmp_path / "first", [line], [capitals], lowercase=True)
    assert stored(folder, manifest, "valid") == stored(folder, manifest, "train")
    assert manifest.text_form == make(tmp_path / "reused", ["a"], vocab_from=folder)[1].text_form == form


def test_the_penn_treebank_has_its_usual_counts(shared, tmp_path):
    manifest = preprocess_lm({s: shared / f"data/ptb/ptb.{s}.txt.gz" for s in ("train", "valid", "test")}, tmp_path)
    counts = {name: split.tokens[0] + split.kept for name, split in manifest.splits.items()}
    assert (counts["valid"], counts["test"], manifest.vocab_size - 2) == (73_760, 82_430, 10_000)


def test_context_free_splits_follow_the_papers_protocol(tmp_path):
    splits = []
    for n, seed in enumerate((1, 1, 2)):
        manifest = preprocess_cfl(
            "dyck",
            tmp_path / str(n),
            CFLOptions(train_size=200, valid_size=30, test_size=2, lengths=(7, 12), test_lengths=(8, 14), seed=seed),
        )
        splits.append({name: stored(tmp_path / str(n), manifest, name) for name in ("train", "valid", "test")})
    first, again, other = splits
    assert first == again and first["train"] != other["train"] and first["test"] == other["test"]
    assert list(map(len, first["test"])) == [8, 8, 10, 10, 12, 12, 14, 14]
    lengths = list(map(len, first["train"]))
    assert set(lengths) == {8, 10, 12} and lengths == [length for length in lengths[::10] for _ in range(10)]
