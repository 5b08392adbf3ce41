import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

import cas_lstm_plugins
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.storage import run_folder
from casctl import app
from casctl.commands import preprocess
from casctl.display import terminal


@pytest.fixture
def spawn(pytestconfig):
    paths = os.pathsep.join(str(pytestconfig.rootpath / part) for part in (".", "cli"))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    started = []

    def start(*words, **options):
        command = [sys.executable, "-m", "casctl", *words]
        started.append(
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, encoding="utf-8", **pipes, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


def test_preprocess_with_named_splits_and_language_codes(casctl, corpus, tmp_path):
    files = ["--train", *corpus["train"], "--valid", *corpus["valid"], "--split", "news={},{}".format(*corpus["test"])]
    result = casctl("preprocess", "translation", *files, "--target-lang", "en_GB", "--out", tmp_path / "[red]")
    assert "1,500" in result.out and "[red]: de to en_GB" in result.out and "lowered" in result.err
    assert (tmp_path / "[red]/news.de-en_GB.en_GB.bin").exists()


def test_translate_keeps_lines_and_order(casctl, run, corpus, tmp_path):
    lines = ["", *corpus["test"][0].read_text(encoding="utf-8").splitlines(), "", "der\u2028Hund\rsieht"]
    expected = "".join(f"{line}\n" for line in cas_lstm_plugins.load(run).translate(lines))
    assert casctl("translate", run, stdin="\r\n".join(lines).encode("utf-16")).out == expected
    (tmp_path / "empty").touch()
    casctl("translate", run, "--input", tmp_path / "empty", "--output", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b""


def test_translate_answers_a_line_before_the_input_ends(spawn, run):
    process = spawn("translate", run)
    for line in ("Ich sage, dass der Hund die Katze sieht.", ""):
        print(line, file=process.stdin, flush=True)
        assert process.stdout.readline() == cas_lstm_plugins.load(run).translate([line])[0] + "\n"
    assert process.communicate() == ("", "") and process.returncode == 0


def test_score_gives_the_nbest_scores(casctl, run, tmp_path):
    line = b"Ich sage, dass der Hund die Katze sieht.\n"
    rows = [row.split("\t") for row in casctl("translate", run, "--nbest", 7, stdin=line).out.splitlines()]
    assert [row[0] for row in rows] == ["1"] * 7
    (tmp_path / "hypotheses").write_text("\n".join(row[2] for row in rows), encoding="utf-8")
    scored = casctl("score", run, "--reference", tmp_path / "hypotheses", stdin=line * 7).out.splitlines()
    assert [float(row.split("\t")[0]) for row in scored] == pytest.approx([float(row[1]) for row in rows], abs=1e-4)
    assert json.loads(casctl("translate", run, "--json", stdin=line).out)["hypotheses"][0]["text"] == rows[0][2]


def test_evaluate_equals_the_sacrebleu_command(casctl, run, corpus, tmp_path):
    source, reference = corpus["test"][0], tmp_path / "reference"
    reference.write_bytes(corpus["test"][1].read_bytes().replace(b" the ", b"  The ", 30))
    files = ["--input", source, "--reference", reference, "--output", tmp_path / "out"]
    ours = json.loads(casctl("evaluate", run, *files, "--json").out)
    command = [sys.executable, "-m", "sacrebleu", reference, "-i", tmp_path / "out", "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert 20 < ours["bleu"] < 99
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert ours["signature"] == bleu["signature"]
    reference.write_bytes(corpus["test"][1].read_bytes().replace(b".", b" ."))
    assert "looks tokenised" in casctl("evaluate", run, *files).err


def test_an_export_finds_its_splits(casctl, run, data, tmp_path):
    casctl("export", run, "--out", tmp_path / "model")
    expected = casctl("evaluate", run).out
    assert expected.startswith("test: 40 sentences")
    assert casctl("evaluate", tmp_path / "model", "--data", data).out == expected

    def evaluate_with_path(path, status):
        """Exports of version 0.1.0 hold the path of their data."""
        manifest = json.loads((tmp_path / "model/manifest.json").read_bytes())
        manifest["data"]["path"] = str(path)
        (tmp_path / "model/manifest.json").write_text(json.dumps(manifest))
        return casctl("evaluate", tmp_path / "model", status=status)

    assert evaluate_with_path(data, 0).out == expected
    assert "--data" in evaluate_with_path(tmp_path / "gone", 1).err


def test_live_display(casctl, data, tmp_path, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        terminal, "err", Console(file=screen, force_terminal=True, width=100, markup=False, highlight=False)
    )
    result = casctl("train", data, "--arch", "cas_lstm_tiny", "--out", tmp_path, "--max-updates", 30, "--json")
    assert json.loads(result.out)["updates"] == 30
    assert all(part in screen.getvalue() for part in ("100%", "tokens/s", "left", "valid loss", "--max-updates 30"))


def test_ctrl_c_saves_and_stops(spawn, data, tmp_path):
    words = ["train", data, "--arch", "cas_lstm_tiny", "--out", tmp_path, "--max-epochs", "500", "--patience", "0"]
    process = spawn(*words, start_new_session=True)
    assert any("valid loss" in line for line in process.stderr)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 130 and "Run the same command to resume" in errors
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["updates"]) == ("epoch", run_folder.latest(tmp_path).updates)


@pytest.mark.slow
def test_ctrl_c_saves_even_if_it_also_ends_the_reader_of_the_output(spawn, data, tmp_path):
    process = spawn("train", data, "--arch", "cas_lstm_tiny", "--out", tmp_path, "--patience", "0")
    assert any("valid loss" in line for line in process.stderr)
    process.stderr.close()
    process.send_signal(signal.SIGINT)
    process.wait(300)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["updates"]) == ("epoch", run_folder.latest(tmp_path).updates)


def test_a_terminated_preprocess_leaves_nothing(spawn, corpus, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    files = ["--train", pipe, corpus["train"][1], "--valid", *corpus["valid"]]
    process = spawn("preprocess", "translation", *files, "--out", tmp_path / "data")
    with pipe.open("w"):
        process.terminate()
    # Python handles a signal that comes just before a read only when that returns, so the pipe is closed first.
    assert process.wait(300) == 143
    assert list(tmp_path.iterdir()) == [pipe]


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_advice(spawn, raw_run, data, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run")
    words = ["train", data, "--arch", "cas_lstm_tiny", "--out", copy, "--max-updates", "4"]
    process = spawn(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)))
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 1 and "disk is full" in errors and "Traceback" not in errors
    assert run_folder.latest(copy).updates == 2 and not list(copy.glob("*.tmp"))


def test_refusals_are_one_line_and_lose_nothing(casctl, run, data, corpus, tmp_path):
    kept, latin = tmp_path / "kept", tmp_path / "[red]latin"
    kept.write_text("precious")
    latin.write_bytes(b"der Hund\n" * 9000 + b"gr\xfc\xdft\n")
    cases = {
        "Did you mean 'cas_lstm_tiny'": ["train", data, "--arch", "cas_lstm_tini", "--out", tmp_path / "run"],
        "is a training run": ["train", run, "--arch", "cas_lstm_tiny", "--out", tmp_path / "run"],
        "is a data folder": ["translate", data, "--output", kept],
        "[red]latin, line 9001": ["translate", run, "--input", latin, "--output", kept, "--beam", 1],
        "both an input and the output": ["translate", run, "--input", kept, "--output", kept],
        "belongs to a data folder or a model": ["evaluate", run, "--output", run / "text/test.en"],
        "not available": ["translate", run, "--device", "cuda:99"],
        "Did you mean 'best'": ["translate", run, "--checkpoint", "bets"],
        "1500 lines but": ["score", run, "--input", corpus["train"][0], "--reference", kept],
        "--reference": ["evaluate", run, "--input", kept],
        "Did you mean 'valid'": ["evaluate", run, "--split", "val"],
        "already exists": ["export", run, "--out", tmp_path],
        "Did you mean 'multi30k'": ["download", "multi30", "--out", tmp_path / "text"],
    }
    for message, words in cases.items():
        result = casctl(*words, status=1)
        (error,) = (line for line in result.err.splitlines() if not line.startswith("Warning"))
        assert message in error and not result.out
    assert set(tmp_path.iterdir()) == {kept, latin} and kept.read_text() == "precious"


def test_archs_and_user_dir(casctl):
    assert all(name in casctl("archs").out for name in ARCHITECTURES)
    assert "--state-handoff" in casctl("archs", "cas_lstm_small").out
    assert Path(casctl("user-dir").out.strip()) == Path(cas_lstm_plugins.__file__).parent


def test_doctor_passes_and_notices_a_wrong_kernel(casctl, monkeypatch):
    from cas_lstm_plugins.ops.recurrent import torch_backend

    assert "FAILED" not in (out := casctl("doctor").out) and out.count(" ms") >= 3
    monkeypatch.setattr(
        torch_backend, "_through_sigmoid", lambda gradient, gate, grad_input: grad_input.copy_(gradient)
    )
    checks = json.loads(casctl("doctor", "--json", status=1).out)["checks"]
    assert "torch back end, cpu" in [check["name"] for check in checks if not check["ok"]]


def test_help_shows_flags_bare_and_arguments_as_they_are_typed(casctl):
    commands = [[], ["preprocess"], *([own.callback.__name__.replace("_", "-")] for own in app.app.registered_commands)]
    commands += [["preprocess", own.callback.__name__.replace("_", "-")] for own in preprocess.app.registered_commands]
    pages = {" ".join(words): casctl(*words, "--help").out for words in commands}
    assert [name for name, page in pages.items() if "<bool>" in page or "] None" in page] == []
    assert "casctl train [OPTIONS] DATA [-- FAIRSEQ_FLAGS...]" in pages["train"]
