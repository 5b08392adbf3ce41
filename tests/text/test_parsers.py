"""Whatever a file holds, each of our parsers gives a result or a clear error."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.text.files.pairs import PairFile
from cas_lstm_plugins.text.files.segments import read_segments
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import phrases, read_labelled
from cas_lstm_plugins.text.trees import read_leaves
from cas_lstm_plugins.text.vocabularies.vectors import read_vectors


def labelled(path):
    return read_labelled(path, ColumnSpec()).examples


def pairs(path):
    return PairFile(path).read()


# A good file, and pieces to damage it with.
FORMS = {
    "sentiment": (labelled, "(3 (2 It) (4 shines))\n(1 (1 Dull) (2 .))\n", ["(", ")", "(2 ", "(9 ", " "]),
    "parse trees": (read_leaves, "( (S (PRP It)\n (VBZ rains)))\n", ["(", ")", "-NONE- ", " "]),
    "sgml": (
        read_segments,
        '<srcset>\n<seg id="1">R&D &#228;</seg>\n</srcset>\n',
        ["<seg>", "</seg>", "&#x110000;", "<"],
    ),
    "vectors": (
        lambda path: read_vectors(path, {"a"}, True),
        "2 2\na 0.5 1\nb 1 2\n",
        [" ", "nan", "1e99", "0 0", "\t"],
    ),
    "pairs": (pairs, "en\tde\nRain\tRegen\n", ['"', ",", "\t", "fr", 'sep="']),
    "tmx": (
        pairs,
        '<tmx><tu><tuv lang="en"><seg>a</seg></tuv><tuv lang="de"><seg>b</seg></tuv></tu></tmx>',
        ["<tu/>", "<seg/>", "&x;", "-", "<![CDATA["],
    ),
    "csv": (labelled, 'text,label\n"a, b",x\nc,y\n', ['"', ",", ";", "\t", "label"]),
    "json": (labelled, '{"text": "a", "label": 1}\n{"text": "b", "label": "y"}\n', ["[", "}", "null", '"', "\\ud800"]),
}
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_file(folder, form, data):
    read, good, pieces = FORMS[form]
    path, text = folder / "sample", good.encode()
    path.write_bytes(text)
    assert list(read(path))
    insertions = st.sampled_from([piece.encode() for piece in (*pieces, "", "\n", "\r")]) | st.binary(max_size=2)
    for start, gone, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 6), insertions), max_size=4)
    ):
        text = text[:start] + piece + text[start + gone :]
    path.write_bytes(text)
    try:
        list(read(path))
    except UserError as error:
        assert "sample" in str(error) and str(error).endswith((".", "?"))


@given(st.recursive(st.sampled_from(["a", "b."]), lambda inner: st.lists(inner, min_size=1, max_size=3), max_leaves=8))
def test_a_tree_gives_a_phrase_for_each_node(tree):
    def written(node):
        return f"(2 {node if isinstance(node, str) else ' '.join(map(written, node))})"

    found, line = phrases(written(tree), "here"), written(tree)
    assert len(found) == line.count("(") and found[-1][0] == line.replace("(2 ", "").replace(")", "")


@settings(max_examples=200)
@given(data=st.data(), value=ANY_JSON)
def test_a_damaged_manifest(lm_data, folder, data, value):
    manifest = json.loads((lm_data / "manifest.json").read_bytes())
    key = data.draw(st.sampled_from(sorted(manifest)))
    (folder / "manifest.json").write_text(json.dumps(data.draw(st.sampled_from([manifest | {key: value}, value]))))
    with contextlib.suppress(UserError):
        found = read_manifest(folder, DataManifest)
        assert all(
            isinstance(getattr(found, name), type(manifest[name]))
            for name in ("splits", "sha256", "unit", "vocabulary")
        )
        data_folder.verify(lm_data, found)
