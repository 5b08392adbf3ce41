"""The choices that are made from a text's script."""

# ruff: noqa: RUF001 (letters of other scripts are meant)

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.bleu_tokenizers import choose_bleu_tokenizer, make_bleu
from cas_lstm_plugins.text.scripts import ScriptCounts
from cas_lstm_plugins.text.sentences.splitting import Splitter, join_sentences, split_sentences
from cas_lstm_plugins.text.vocabularies.tokenizers import Tokenizer, choose_tokenizer

ENGLISH = "The old dog sleeps in the garden behind our house."
CHINESE = "我的朋友今天在家里看书。"
# The lines, BLEU's tokeniser, a classifier's tokeniser, and whether cutting at spaces would fail.
TEXTS = {
    "english": ([ENGLISH], "13a", "nltk", False),
    "vietnamese": (["Tôi thích đọc sách ở nhà."], "13a", "nltk", False),
    "korean": (["나는 오늘 집에서 책을 읽는다 ㅋㅋ"], "13a", "nltk", False),
    "emoji": (["so good 🙂🙂🙂🙂 , love it 🎉🎉🎉"], "13a", "nltk", False),
    "hindi": (["मैं घर पर किताब पढ़ता हूँ।"], "13a", "mixed", False),
    "arabic": (["هل تقرأ الكتاب في البيت؟"], "13a", "mixed", False),
    "amharic": (["እኔ ዛሬ ቤት ውስጥ መጽሐፍ አነባለሁ።"], "13a", "mixed", False),
    "amharic with word marks": (["እኔ፡ዛሬ፡ቤት፡ውስጥ፡መጽሐፍ፡አነባለሁ።"], "intl", "mixed", True),
    "chinese": ([CHINESE], "zh", "characters", True),
    "chinese in phrases": (["质量很好 物流很快 非常满意"], "zh", "characters", True),
    "chinese in words": (["我 的 朋友 今天 在 家里 看 书 。"], "zh", "nltk", False),
    "japanese": (["私は今日コーヒーを飲みます。"], "char", "characters", True),
    "thai": (["วันนี้ฉันอ่านหนังสือที่บ้าน พรุ่งนี้ฉันจะไปโรงเรียน"], "char", "characters", True),
    "thai in words": (["วันนี้ ฉัน อ่าน หนังสือ ที่ บ้าน"], "char", "nltk", False),
    "khmer": (["ខ្ញុំអានសៀវភៅនៅផ្ទះ។"], "char", "characters", True),
    "lao": (["ຂ້ອຍອ່ານປຶ້ມຢູ່ເຮືອນ"], "char", "characters", True),
    "burmese": (["ကျွန်တော်အိမ်မှာ စာအုပ်ဖတ်နေပါတယ်။"], "char", "characters", True),
    "tibetan": (["ང་ནང་ལ་དེབ་ཀློག་གི་ཡོད།"], "char", "characters", True),
    "english, then chinese": ([ENGLISH] * 5000 + [CHINESE] * 5000, "zh", "mixed", True),
    "english with a rare quotation": ([ENGLISH] * 99 + ["They call it 北京 there."], "13a", "nltk", False),
    "single words": (["Moskva", "Praha"], "char", "nltk", False),
}
every_text = pytest.mark.parametrize(("lines", "bleu", "classifier", "lacks_spaces"), TEXTS.values(), ids=TEXTS)


@every_text
def test_choices_follow_the_script(lines, bleu, classifier, lacks_spaces):
    assert choose_bleu_tokenizer(lines) == bleu
    assert choose_tokenizer(lines) == classifier
    assert ScriptCounts.of(lines).lacks_spaces == lacks_spaces


@pytest.mark.parametrize("name", TEXTS)
def test_perfect_output_scores_100(name):
    lines = TEXTS[name][0][-2:]
    assert make_bleu(choose_bleu_tokenizer(lines)).corpus_score(lines, [lines]).score == pytest.approx(100)


@pytest.mark.parametrize("lines", [[], [""], ["12", "?"]])
def test_text_with_no_letters_gets_the_defaults(lines):
    assert (choose_bleu_tokenizer(lines), choose_tokenizer(lines)) == ("13a", "nltk")
    assert not ScriptCounts.of(lines).lacks_spaces


def test_an_unknown_bleu_tokeniser_is_refused():
    with pytest.raises(UserError, match="Did you mean 'char'"):
        make_bleu("chars")


def test_the_mixed_tokeniser_cuts_each_script_in_its_way():
    mixed = Tokenizer("mixed")
    assert mixed("It isn't 很好、really") == "it is n't 很 好 、 really"
    assert mixed("यह अच्छा है। እኔ፡ዛሬ።") == "यह अच्छा है । እኔ ፡ ዛሬ ።"
    assert mixed(ENGLISH) == Tokenizer("nltk")(ENGLISH)


@pytest.mark.parametrize(
    ("sentences", "space"),
    [
        (["वह आया।", "वह गया॥", "कौन है?"], " "),
        (["هل أنت هنا؟", "یہ کتاب ہے۔", "نعم."], " "),
        (["እሱ መጣ።", "ማን ነው፧", "እሷ ሄደች።"], " "),
        (["Նա եկավ։", "Ես գնացի։"], " "),
        (["ის მოვიდა NATO-ში.", "მე წავედი."], " "),
        (["그는 왔다.", "나는 갔다!"], " "),
        (["ខ្ញុំអាន។", "គាត់ដេក។"], " "),
        (["သူလာတယ်။", "သူသွားတယ်။"], " "),
        (["ང་འགྲོ།", "ཁོ་ཡོང།"], " "),
        (["วันนี้ฉันอ่านหนังสือ 3 เล่มที่บ้าน", "พรุ่งนี้ฉันจะไปโรงเรียน"], " "),
        (["เด็ก ๆ อ่านหนังสือที่บ้านในปีพ.ศ.๒๕๖๐ ทุกวันหลังเลิกเรียน", "พรุ่งนี้ฉันจะไปโรงเรียน"], " "),
        (["Er sagte „gut.“", "Sie zahlt 3.50 auf a.b.de…", "Ja"], " "),
        (["他来了。", "“好！”", "iPhone很贵？！", "再见"], ""),
        (["「行く。」", "値は３．５です．", "はい｡"], ""),
    ],
)
def test_sentences_of_any_script_are_split_and_joined(sentences, space):
    line = space.join(sentences)
    assert split_sentences(line) == sentences
    assert join_sentences(sentences) == line


def test_a_sentence_may_end_with_no_space_after_it():
    assert split_sentences("वह आया।वह गया।") == ["वह आया।", "वह गया।"]
    assert split_sentences("1.他来了!我走了.好") == ["1.他来了!", "我走了.", "好"]


def test_thai_that_is_cut_into_words_is_one_sentence():
    [line] = TEXTS["thai in words"][0]
    assert split_sentences(line) == [line]


def test_given_marks_replace_the_usual_ones():
    line = "Ποιος; Εγώ. Ναι ] Όχι"
    assert Splitter(marks=";]^").split(line) == ["Ποιος;", "Εγώ. Ναι ]", "Όχι"]
    assert Splitter(marks="").split(line) == [line]
