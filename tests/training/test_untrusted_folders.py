"""A stored folder is data: nothing in it becomes an import, a foreign flag or a path outside it."""

import json
import os
import shutil

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.export import export
from cas_lstm_plugins.training.plan import plan_training


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def plugin(tmp_path):
    """A package that leaves a mark if it is imported, which no test may let happen."""
    folder = tmp_path / "marker_plugin"
    folder.mkdir()
    (folder / "__init__.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    yield str(folder)
    assert not (tmp_path / "mark").exists()


@pytest.fixture
def copy(raw_run, tmp_path):
    return shutil.copytree(raw_run, tmp_path / "run")


@pytest.fixture
def plan(data):
    def plan(out, *flags, data=data, **options):
        return plan_training(TrainConfig(data=data, arch="cas_lstm_tiny", out=out, fairseq_flags=flags, **options))

    return plan


@pytest.mark.parametrize(
    ("key", "value"),
    [("user_dir", "{}"), ("lr", 5.0), ("encoder_cell", "--user-dir={}"), ("encoder_layers", "--user-dir={}")],
)
@pytest.mark.parametrize("kind", ["export", "checkpoint"])
def test_a_models_config_holds_only_its_own_options(plan, copy, plugin, tmp_path, kind, key, value):
    added = {key: value.format(plugin) if isinstance(value, str) else value}
    if kind == "export":
        parent = tmp_path / "model"
        export(copy, parent)
        edit_manifest(parent, lambda manifest: manifest["model"].update(added))
    else:
        parent = copy
        checkpoint = torch.load(copy / "checkpoint_best.pt")
        checkpoint["cfg"]["model"].update(added)
        torch.save(checkpoint, copy / "checkpoint_best.pt")
    with pytest.raises(UserError, match=key):
        plan(tmp_path / "tuned", init_from=parent)
    with pytest.raises(UserError, match=key):
        cas_lstm_plugins.load(parent)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("--user-dir", ["{}"]),
        ("--user-dir={}", []),
        ("--user-di", ["{}"]),
        ("--clip-norm", ["1", "--user-dir", "{}"]),
        ("--save-dir", ["{}"]),
        ("-s", ["../xx"]),
        ("--init-weights", ["{}"]),
        ("--log-file", ["7"]),
        ("--tensorboard-logdir", ["{}"]),
        ("--quantization-config-path", ["{}"]),
        ("--valid-subset", ["../valid"]),
        ("--adam-betas", ["(0.9, open('{}/../mark', 'w'))"]),
        ("--task", ["audio_pretraining"]),
        ("--azureml-logging", []),
    ],
)
def test_a_remembered_flag_that_reaches_outside_is_refused_by_name(plan, copy, plugin, name, values):
    added = {name.format(plugin): [value.format(plugin) for value in values]}
    edit_manifest(copy, lambda manifest: manifest["flags"].update(added))
    with pytest.raises(UserError, match={"-s": "--source-lang"}.get(name, name.partition("=")[0])):
        plan(copy)


def test_plain_flags_are_remembered_and_a_path_counts_when_it_is_typed_again(plan, tmp_path):
    run = tmp_path / "run"
    plain = ["--adam-betas", "(0.8, 0.99)", "--update-freq", "1,2", "--keep-last-epochs", "-1", "--sentence-avg"]
    plain += ["--max-tokens-valid", "900", "--valid-subset", "valid,test", "--cas-lambda", "trainable"]
    logging = ["--log-file", str(tmp_path / "log")]
    first = plan(run, *plain, *logging, select_by="bleu")
    run.mkdir()
    (run / "manifest.json").write_text(json.dumps(first.manifest.to_json()))
    assert plan(run, *logging).words == first.words
    with pytest.raises(UserError, match=r"--log-file .* give it again"):
        plan(run)


def test_the_path_of_a_parent_is_not_followed(plan, copy, raw_run):
    for checkpoint in copy.glob("*.pt"):
        checkpoint.unlink()
    edit_manifest(copy, lambda manifest: manifest.update(init_from=str(raw_run)))
    with pytest.raises(UserError, match="Give --init-from again"):
        plan(copy)
    assert plan(copy, init_from=raw_run).manifest.init_from == str(raw_run)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda manifest: manifest.update(languages=["de", "--user-dir=x"]), "--user-dir=x"),
        (lambda manifest: manifest.update(languages=["de", "en/../../x"]), "en/../../x"),
        (lambda manifest: manifest["sha256"].update({"/etc/elsewhere": "0"}), "/etc/elsewhere"),
        (lambda manifest: manifest["splits"].update({"../up": manifest["splits"]["valid"]}), "../up"),
    ],
)
def test_a_name_in_a_manifest_stays_inside_its_folder(plan, data, tmp_path, change, name):
    changed = shutil.copytree(data, tmp_path / "data")
    edit_manifest(changed, change)
    with pytest.raises(UserError, match=f"'{name}' where a plain name belongs"):
        plan(tmp_path / "run", data=changed)


@pytest.mark.parametrize("name", ["train.log", "dict.fr.txt", "text/test.en", "evaluations", "checkpoint_best.pt"])
def test_a_link_out_of_a_folder_is_refused(plan, copy, tmp_path, name):
    (copy / name).unlink(missing_ok=True)
    (copy / name).symlink_to(tmp_path / "elsewhere")
    for use in (plan, cas_lstm_plugins.load, lambda run: export(run, tmp_path / "model")):
        with pytest.raises(UserError, match=f"{name} is a link that leads out"):
            use(copy)


def test_harmless_links_are_left_alone_and_a_pipe_is_not_waited_for(plan, copy, data, tmp_path):
    (copy / "data").symlink_to(data)
    (copy / "newest.pt").symlink_to("checkpoint_last.pt")
    (tmp_path / "alias").symlink_to(copy)
    assert plan(tmp_path / "alias").resume.updates == 2
    os.mkfifo(copy / "checkpoint9.pt")
    with pytest.raises(UserError, match="is a pipe"):
        plan(copy)
