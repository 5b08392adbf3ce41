"""Where the one splitter cuts, and where it must not."""

# ruff: noqa: RUF001

import gzip
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins.text.sentences.splitting import Splitter, learn_abbreviations, split_sentences


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "Dr. Weber waits in St. Louis.|Mr. J. R. Brown is 35.|Police came at 5 p.m. on Jan. 3."),
        ("en", "He lives in the U.S.|The U.S. Army does not.|See No. 5, i.e. Fig. 2."),
        ("en", '"Why?" Tom asked.|"Why not?" she said... and left.|No.|"Go."|He went!|Did he?'),
        ("en", "the dog sleeps.|dr. weber sings!|why not"),
        ("en", "DR. WEBER SLEEPS.|THE CAT SINGS."),
        ("en", "The dog sleeps.|the cat sings."),
        ("de", "Er kam am 3. Mai, z. B. mit ca. 20 Leuten bzw. Hunden.|Er ging."),
        (
            "de",
            "Sie wurde 2.|Der Hund sah die DVD.|Es war 2014.|Gut.",
        ),
        ("fr", "M. Dupont est arrivé.|« Pourquoi ? » demanda Mme. Roux.|« Voilà. »|Il est parti."),
        ("es", "La Sra. García vive en EE.UU. con el Dr. Ruiz.|¿Y tú?|¡Yo no!"),
        ("ru", "Проф. А. С. Иванов живёт на ул. Ленина.|Он спит."),
        ("id", "Bpk. Ali tinggal di Jl. Merdeka.|Dia tidur."),
        ("en", "It is on Main St.|The price is approx. 5 pounds."),
        ("de", "Sie hat die Nummer 10.|Kinder spielen in der Hauptstr. neben Nr. 5 und Hunden.|„Komm!“|Sie ging."),
        ("el", "Τι κάνεις;|Είμαι καλά."),
        ("ja", "「行こう。」と彼は言った。|“走吧！”他说。|好。"),
        ("ar", "جاء د. أحمد.|هو هنا."),
        ("it", "Ecco il sig. Bianchi.|Dorme."),
        ("tr", "Doç. Can geldi.|Uyuyor."),
        (None, "Prof. Klein kommt am 3. Mai.|Sra. Ruiz no.|Good."),
    ],
)
def test_only_the_marked_places_are_cut(language, marked):
    splitter = Splitter(language=language, openers={"the", "der"})
    assert splitter.split(marked.replace("|", " ")) == marked.split("|")


def test_a_corpus_shows_its_abbreviations():
    corpus = [f"{name} bugün uyuyor." for name in ("Doç. Ali", "Doç. Ayşe", "Doç. Can", "Ali geldi. Can")]
    assert learn_abbreviations(corpus) == ["Doç"]
    line = "Dün Doç. Ali geldi. DOÇ. CAN uyuyor."
    assert len(Splitter(language="tr").split(line)) == 4
    assert len(Splitter(language="tr", abbreviations={"Doç"}).split(line)) == 2


@given(st.text(st.sampled_from("Aab1 .?!…。\"')»ก\u00a0\n")))
def test_nothing_but_white_space_is_lost(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("language", ["de", "en"])
def test_captions_are_seldom_cut_and_their_joints_seldom_missed(shared, language):
    lines = gzip.decompress((shared / f"data/multi30k/val.{language}.gz").read_bytes()).decode().splitlines()
    lines = [line for line in lines if line.endswith(".")]
    splitter = Splitter(language=language)
    assert sum(bool(splitter.cuts(line)) for line in lines) < 0.005 * len(lines)
    found = sum(len(first) in splitter.cuts(f"{first} {second}") for first, second in itertools.pairwise(lines))
    assert found > 0.99 * len(lines)
