"""Exports, opened by transformers as its users open them, against `cas_lstm_plugins.load`."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import cas_lstm_plugins
from cas_lstm_plugins import UserError, models
from cas_lstm_plugins.architectures import model_name
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.models.base import DataShape
from cas_lstm_plugins.models.weights import write_weights
from cas_lstm_plugins.storage.manifest import DataReference, ExportManifest, write_manifest
from cas_lstm_plugins.storage.model_folder import WEIGHTS
from cas_lstm_plugins.text.vocabularies.subwords import EOS, SPECIALS
from cas_lstm_plugins.training.export import export
from tests.helpers.untrained_lms import MODELS, TEXT, vocabulary_of

PROMPTS = ["the", "a cat sees the", "", "the dogs", "a cat"]


@pytest.fixture(scope="module", autouse=True)
def modules_folder(tmp_path_factory):
    """transformers copies a folder's code to the user's cache."""
    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


def write_untrained(name, folder):
    """A plain export with random weights, which are large enough for a misplaced state to show."""
    arch, options = MODELS[name]
    vocabulary = vocabulary_of("word")
    config = model_config(arch, options)
    torch.manual_seed(1)
    model = models.MODELS[model_name(arch)].build(config, DataShape(len(vocabulary.pieces)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    folder.mkdir()
    write_weights(model.state_dict(), folder / WEIGHTS)
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in vocabulary.pieces[SPECIALS:]))
    manifest = ExportManifest(
        task="lm",
        vocabulary=vocabulary.fingerprint,
        unit="word",
        details={"cfl": None},
        arch=arch,
        data=DataReference(path="", sha256=""),
        model={"_name": arch, **vars(config)},
        updates=[0],
        exported_by=cas_lstm_plugins.__version__,
    )
    write_manifest(folder, manifest)
    return folder


def opened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer, ours=cas_lstm_plugins.load(folder))


@pytest.fixture(scope="module", params=MODELS)
def each(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export(write_untrained(request.param, folder / "plain"), folder / "model", format="hugging-face")
    return opened(folder / "model")


@torch.no_grad()
def assert_scores_as_ours(both, lines, side="right"):
    batch = both.tokenizer([line + both.tokenizer.eos_token for line in lines], padding=True, padding_side=side)
    tokens, mask = torch.tensor(batch.input_ids), torch.tensor(batch.attention_mask).bool()
    log_probs = both.model(tokens, mask).logits.log_softmax(2)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    for row, is_scored, line in zip(log_probs, mask[:, 1:] & mask[:, :-1], both.ours.score(lines), strict=True):
        assert row[is_scored].tolist() == pytest.approx([-bits * math.log(2) for bits in line.surprisals], abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_log_probabilities_are_ours(each, side):
    assert_scores_as_ours(each, [*TEXT, "", "an unknown word"], side)


@torch.no_grad()
def test_a_line_starts_alike_with_any_number_of_start_symbols(each):
    tokens = each.tokenizer(TEXT[2], return_tensors="pt").input_ids
    expected = each.model(tokens).logits
    for use_cache in (False, True):
        torch.testing.assert_close(each.model(tokens[:, 1:], use_cache=use_cache).logits, expected[:, 1:])
        twice = torch.cat([tokens[:, :1], tokens], dim=1)
        torch.testing.assert_close(each.model(twice, use_cache=use_cache).logits[:, 1:], expected)


def generated(both, prompts, **options):
    """Five new tokens for each prompt, and their scores."""
    batch = both.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    lengths = {"min_new_tokens": 5, "max_new_tokens": 5}
    result = both.model.generate(**batch, **lengths, **options, return_dict_in_generate=True, output_scores=True)
    scores = result.get("sequences_scores", torch.stack(result.scores, dim=1))
    return result.sequences[:, -5:], scores


@pytest.mark.parametrize("beams", [1, 3])
def test_a_left_padded_batch_generates_as_each_prompt_alone(each, beams):
    alone = [generated(each, [prompt], num_beams=beams, use_cache=False) for prompt in PROMPTS]
    expected = tuple(map(torch.cat, zip(*alone, strict=True)))
    for use_cache in (True, False):
        together = generated(each, PROMPTS, num_beams=beams, use_cache=use_cache)
        torch.testing.assert_close(together, expected, atol=1e-4, rtol=0)


def test_the_cache_spares_reading_anything_again(each, monkeypatch):
    monkeypatch.setattr(each.model.decoder, "forward", lambda *args: pytest.fail("A whole line was read."))
    widths = []
    watch = lambda module, args, kwargs: widths.append(kwargs["input_ids"].size(1))  # noqa: E731
    with each.model.register_forward_pre_hook(watch, with_kwargs=True):
        generated(each, PROMPTS)
    assert widths == [5, 1, 1, 1, 1]


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_caller_can_go_on_from_a_cache(each, keyword):
    tokens = each.tokenizer(TEXT[2], return_tensors="pt").input_ids
    cache = each.model(tokens[:, :3], use_cache=True).cache
    rest = each.model(tokens[:, 3:], **{keyword: cache}).logits
    torch.testing.assert_close(rest, each.model(tokens).logits[:, 3:], atol=1e-4, rtol=0)


def test_the_bare_model_gives_the_features_and_saves_itself(each, tmp_path):
    each.model.save_pretrained(tmp_path)
    bare = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    batch = each.tokenizer(TEXT, padding=True, return_tensors="pt")
    features = bare(**batch).last_hidden_state
    assert features.shape == (*batch.input_ids.shape, bare.config.hidden_size)
    torch.testing.assert_close(each.model.decoder.logits(features), each.model(**batch).logits)


def test_the_loss_is_that_of_the_tokens_without_padding(each):
    batch = each.tokenizer(TEXT, padding=True, padding_side="left", return_tensors="pt")
    bits = [bits for line in each.ours.score(TEXT) for bits in line.surprisals[:-1]]
    loss = each.model(**batch, labels=batch.input_ids).loss
    assert loss.item() == pytest.approx(sum(bits) / len(bits) * math.log(2), abs=1e-4)


@pytest.mark.parametrize("fixture", ["stream_run", "lm_run"])
def test_a_trained_run_through_the_command_and_a_pipeline(casctl, fixture, request, corpus, tmp_path):
    run = request.getfixturevalue(fixture)
    casctl("export", run, "--out", tmp_path / "model", "--format", "hugging-face")
    both = opened(tmp_path / "model")
    both.ours = cas_lstm_plugins.load(run)
    lines = corpus["valid"][1].read_text(encoding="utf-8").splitlines()[:6]
    assert_scores_as_ours(both, lines)

    prompts = [" ".join(line.split()[:words]) for words, line in enumerate(lines, 1)]
    write = transformers.pipeline("text-generation", str(both.folder), trust_remote_code=True)
    results = write(prompts, do_sample=False, max_new_tokens=20, batch_size=3)
    assert [result["generated_text"] for [result] in results] == both.ours.generate(
        prompts, temperature=0, max_tokens=20
    )


def test_after_the_model_its_tokeniser_opens_without_a_question(casctl, lm_run, tmp_path, monkeypatch):
    casctl("export", lm_run, "--out", tmp_path / "model", "--format", "hugging-face")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("the dog").input_ids
    assert not questions


def test_refusals_leave_nothing(casctl, run, tmp_path):
    plain = write_untrained("mogrifier", tmp_path / "plain")
    cases = {
        "is for language models": [run, "--format", "hugging-face"],
        "hugging-face": [plain, "--format", "huggingface"],
        "exported model already": [plain, "--format", "hugging-face", "--average", "2"],
    }
    for reason, words in cases.items():
        assert reason in " ".join(casctl("export", *words, "--out", tmp_path / "model", status=1).err.split())
    assert list(tmp_path.iterdir()) == [plain]


def test_a_missing_transformers_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "cas_lstm_plugins.hugging_face", raising=False)
    monkeypatch.delattr(cas_lstm_plugins, "hugging_face", raising=False)
    with pytest.raises(UserError, match=r"pip install '\.\[hugging-face\]'"):
        export(write_untrained("mogrifier", tmp_path / "plain"), tmp_path / "model", format="hugging-face")


def test_another_program_needs_neither_fairseq_nor_an_import_of_ours(tmp_path, pytestconfig):
    export(write_untrained("mogrifier", tmp_path / "plain"), tmp_path / "model", format="hugging-face")
    script = (
        "import sys; sys.modules['fairseq'] = None; import torch, transformers;"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True);"
        f"assert model.generate(torch.tensor([[{EOS}]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 3)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], cwd=pytestconfig.rootpath, check=True)
