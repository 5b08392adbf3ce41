"""Where running text is expected, a table is refused or gives one column, and prose is never taken for a table."""

import io
import tarfile

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.segments import TextLayout, read_pairs, read_segments
from cas_lstm_plugins.text.vocabularies.units import read_lm_lines

MEMORY = '<tmx><body><tu><tuv lang="EN"><seg>Rain.</seg></tuv><tuv lang="DE"><seg>Regen.</seg></tuv></tu></body></tmx>'
TABLES = {
    "id,body\n1,It rains\n2,It snows\n": "a table",
    "ticket;remark\nA1;It rains\nB2;It snows\n": "a table",
    'It rains,wet\n"Well, it snows",cold\nIt is fine,dry\n': "a table",
    "It rains.,Es regnet.\nIt snows.,Es schneit.\n": "a table",
    "文本,标签\n下雨了,1\n下雪了,0\n": "a table",
    "Weather\n\nen, de\nIt rains, Es regnet\nIt snows, Es schneit\n": "a table",
    '"It rains\tEs regnet\nIt snows\tEs schneit\n': "a table",
    "sep=;\na;b\n": "a table",
    '{"text": "It rains"}\n': "JSON lines",
    '[\n  {\n    "text": "It rains"\n  }\n]\n': "JSON",
    "__label__wet It rains\n": "labelled text in fastText's form",
    MEMORY: "a TMX translation memory",
}
PROSE = [
    "Yes, it rains.\nNo, it snows.\nWell, it may.\n",
    "Hi, Ben\nSo, it\n",
    "Review, please\nThanks, Ann\n",
    "It costs 1,200\nIt costs 3,400\nIt costs 5,600\n",
    "你好,世界。\n下雨了,回家吧。\n天晴了,出去吧。\n",
    "a , b\nc , d\n",
    "\tIndented once.\n\tIndented again.\n",
    "One\ttab here.\nNone here.\nNor here.\n",
    "Ann &apos;s dog\nBen &apos;s cat\n",
    "Yes, it rains.\nNo,it snows.\n",
    "x = 1;\ny = 2;\n",
    '{laughs} Yes.\n{"Really"} he wrote.\n',
    "[\nApplause\n]\n",
    "text\nis a word\n",
    "The <tmx> tag opens a memory.\n",
]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="input.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("unit", ["word", "byte"])
@pytest.mark.parametrize("text", TABLES, ids=range(len(TABLES)))
def test_a_table_is_refused_by_name_unless_its_lines_are_asked_for(saved, text, unit):
    with pytest.raises(UserError, match=f"is {TABLES[text]}, not running text.*--text-column.*--lines"):
        list(read_lm_lines(saved(text), unit))
    assert list(read_lm_lines(saved(text), unit, layout=TextLayout(plain=True))) == text.splitlines()


@pytest.mark.parametrize("text", PROSE, ids=range(len(PROSE)))
def test_prose_is_never_refused(saved, text):
    assert list(read_segments(saved(text))) == text.splitlines()


def test_a_files_name_settles_a_doubtful_case(saved):
    for text in ("Yes, it rains.\nNo, it snows.\n", "text\nIt rains\n", "remark_1\nIt rains\n"):
        with pytest.raises(UserError, match="is a table"):
            list(read_segments(saved(text, "input.CSV")))
    assert list(read_segments(saved("It rains.\nWell, it may.\n", "input.csv"))) == ["It rains.", "Well, it may."]


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("unit", ["word", "byte"])
def test_a_tar_archive_is_refused_by_name(tmp_path, mode, unit):
    text = b"It rains.\n" * 20_000
    member = tarfile.TarInfo("corpus.txt")
    member.size = len(text)
    with tarfile.open(tmp_path / "corpus", mode) as archive:
        archive.addfile(member, io.BytesIO(text))
    with pytest.raises(UserError, match="is a tar archive"):
        list(read_lm_lines(tmp_path / "corpus", unit))


@pytest.mark.parametrize(
    ("text", "column", "lines"),
    [
        ('id,Body\n1,"Rain,\nthen snow"\n\n2,\n3,Sun\n', "body", ["Rain, then snow", "", "", "Sun"]),
        ("Remark\nRain, then snow\nSun\n", "Remark", ["Rain, then snow", "Sun"]),
        ("1\tRain\n2\tSun\n", "2", ["Rain", "Sun"]),
        ("id,remark\n1,Rain\n", "2", ["Rain"]),
        ('{"translation": {"en": "Rain", "de": "Regen"}}\n', "de", ["Regen"]),
        ("__label__wet __label__cold Rain\n", "text", ["Rain"]),
        (MEMORY, "de", ["Regen."]),
    ],
    ids=range(7),
)
def test_a_column_is_read_with_every_row_in_its_place(saved, text, column, lines):
    layout = TextLayout(column)
    assert list(read_segments(saved(text), layout=layout)) == lines
    assert list(read_lm_lines(saved(text), "byte", layout=layout)) == list(filter(None, lines))


def test_the_two_sides_may_be_columns_of_one_table_or_of_two(saved):
    table = saved("en,de\nRain,Regen\nSun,Sonne\n")
    pairs = [("Rain", "Regen"), ("Sun", "Sonne")]
    assert list(read_pairs(table, table, layout=TextLayout("en", reference_column="de"))) == pairs
    assert list(read_pairs(table, saved("Regen\nSonne\n", "de"), layout=TextLayout("en"))) == pairs
    with pytest.raises(UserError, match=r"no columns 'fr'\. Give one of these: 1 'en', 2 'de'"):
        list(read_segments(table, layout=TextLayout("fr")))
