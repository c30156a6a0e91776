"""What a model's folder may hold, and that no input or finished work is destroyed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from torch import nn

import lissom
from lissom.runtime import folder
from lissom.training.loop import Trainer

QUIET = {"quiet": True, "device": "cpu"}
SECRET = "zebra7secret"


def contents(place):
    return {file.name: file.read_bytes() for file in place.iterdir()}


def assert_private(place, *secrets):
    for name, content in contents(place).items():
        assert not [secret for secret in (SECRET, sys.prefix, *secrets) if str(secret).encode() in content], (
            name
        )
        assert b"data:image/jpeg" not in content


@pytest.fixture
def home(tmp_path):
    (tmp_path / SECRET).mkdir()
    return tmp_path / SECRET


@pytest.fixture
def embedder(home):
    toys.upstream("bert").bert.save_pretrained(home / "model")
    toys.tokenizer().save_pretrained(home / "model")
    return home / "model"


@pytest.fixture
def few(unseen):
    return sorted(unseen.rglob("*.png"))[::24]


def test_an_embedders_texts_labels_and_paths_are_only_beside_its_folder(embedder, home, tmp_path):
    texts = [f"{text} {SECRET}text" for text in toys.sentences(20)]
    labels = [f"{SECRET}label{row % 2}" for row in range(19)] + [f"{SECRET}, rare"]
    result = lissom.slim(embedder, (texts, labels), max_drop=50, out=tmp_path / "out", **QUIET)
    assert_private(tmp_path / "out", tmp_path)
    assert json.loads((tmp_path / "out" / "summary.json").read_text()) == json.loads(
        json.dumps(result.summary)
    )
    assert result.report == tmp_path / "out-report.html" and result.examples["changes"][0]["name"] in texts
    assert all(word in result.report.read_text() for word in (f"{SECRET}text", f"{SECRET}label"))


def test_photos_and_their_names_are_only_beside_the_folder(command, toy, few, home, tmp_path):
    model = shutil.copytree(toy, home / "model")
    (home / "photos").mkdir()
    for number, photo in enumerate(few):
        shutil.copy(photo, home / "photos" / f"{number}.png")
    (home / "photos" / "broken.png").write_text("not a photo")
    (tmp_path / "out-report.html").write_text("mine")
    for _ in range(2):
        status, out, _ = command("slim", model, home / "photos", "--output", "tokens", "-o", tmp_path / "out")
        assert status == 0 and "broken.png" in out and out.endswith(f"{tmp_path / 'out-report-2.html'}\n")
    assert_private(tmp_path / "out", tmp_path, "broken.png")
    assert "Left out 1 that" in (tmp_path / "out" / "report.html").read_text()
    assert "data:image/jpeg" in (tmp_path / "out-report-2.html").read_text()
    assert (tmp_path / "out-report.html").read_text() == "mine"


def test_a_language_models_folder_holds_no_prompt(home, tmp_path):
    texts = [f"{SECRET} {text} {text}" for text in toys.sentences(30)]
    result = lissom.slim(
        toys.saved_decoder("llama", home / "model"), texts, size=1, out=tmp_path / "out", **QUIET
    )
    assert_private(tmp_path / "out", tmp_path, SECRET[:6])
    assert (
        result.examples["generations"][0]["prompt"].count(SECRET[:6])
        and SECRET[:6] in result.report.read_text()
    )


def test_a_students_folder_holds_no_path(embedder, home, tmp_path):
    student = shutil.copytree(embedder, home / "student")
    data = toys.sentences(60), [f"{SECRET}{row % 2}" for row in range(60)]
    lissom.distill(embedder, student, data, epochs=1, out=tmp_path / "out", **QUIET)
    assert_private(tmp_path / "out", tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "run {model} {table} -o {table}",
        "run {model} {link} -o {table}",
        "run {model} {table} -o {link}",
        "run {model} hello --labels {table} -o {table}",
        "run {model} hf:{tables} -o {table}",
        "compare {model} {model} --data {table} -o {tables}/../tables/d.csv",
        "compare {model} {model} --data {table} -o {model}/notes.html",
        "slim {model} {table} -o {model}",
        "slim {model} {table} -o {model}/../model/",
        "slim {other} {table} --plan {model}/lissom.json -o {model}",
        "distill {other} {model} {table} -o {model}",
        "inspect {model} {table} -o {tables}",
    ],
)
def test_an_output_never_replaces_an_input(words, command, tmp_path):
    stored = Path(__file__).parent / "fixtures" / "format-1" / "text"
    model, tables = shutil.copytree(stored, tmp_path / "model"), tmp_path / "tables"
    tables.mkdir()
    pd.DataFrame({"text": toys.sentences(50)}).to_csv(tables / "d.csv")
    (tmp_path / "link.csv").symlink_to(tables / "d.csv")
    if "notes" in words:
        (model / "notes.html").write_text("mine")
    before = contents(model), contents(tables)
    places = {"model": model, "other": stored, "tables": tables, "table": tables / "d.csv"}
    status, _, err = command(*(word.format(link=tmp_path / "link.csv", **places) for word in words.split()))
    assert status == 2 and "would replace the input" in err and before == (contents(model), contents(tables))


def test_a_result_is_not_saved_over_the_folder_that_its_model_was_loaded_from(toy, few, tmp_path):
    lissom.slim(toy, few, out=tmp_path / "first", **QUIET)
    with pytest.raises(lissom.OutputError, match="would replace the input"):
        lissom.slim(lissom.load(tmp_path / "first"), few, out=tmp_path / "first", **QUIET)


@pytest.mark.parametrize("trouble", ["a file appears", "the disk is full"])
def test_a_result_that_cannot_be_written_is_kept(trouble, toy, few, tmp_path, monkeypatch):
    write = folder.write_summary

    def full(*_):
        raise OSError(28, "No space left on device")

    def then_trouble(*arguments):
        if trouble == "a file appears":
            (tmp_path / "out").mkdir()
            (tmp_path / "out" / "mine.txt").write_text("mine")
        else:
            monkeypatch.setattr(shutil, "copyfile", full)
        return write(*arguments)

    monkeypatch.setattr(folder, "write_summary", then_trouble)
    with pytest.raises(lissom.OutputError, match="is kept in") as error:
        lissom.slim(toy, few, out=tmp_path / "out", **QUIET)
    kept = Path(re.search("kept in (.*)", str(error.value))[1])
    del error
    assert (kept.parent == tmp_path) == (trouble == "a file appears")
    np.testing.assert_allclose(lissom.load(kept).predict(few), lissom.load(toy).predict(few), atol=0.2)
    shutil.rmtree(kept)


def test_a_temporary_folder_with_no_room_does_not_lose_the_result(toy, few, tmp_path, monkeypatch):
    write = Path.write_bytes

    def only_here(path, content):
        if tmp_path not in path.parents:
            raise OSError(28, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", only_here)
    lissom.slim(toy, few, out=tmp_path / "out", **QUIET)
    assert lissom.load(tmp_path / "out").labels == toys.CLASSES


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(
    ("call", "number", "moment", "status"),
    [
        ("lissom.cli.main()", signal.SIGTERM, "Measuring what each lever costs", 0),
        (
            "sys.argv += ['--levers', 'int8']; lissom.cli.main()",
            signal.SIGINT,
            "Saving, reloading and checking",
            0,
        ),
        (
            "lissom.slim(*sys.argv[2:4], out=sys.argv[5], limit=20)",
            signal.SIGTERM,
            "Saving, rel",
            -signal.SIGTERM,
        ),
    ],
)
def test_a_stop_signal_keeps_the_search(call, number, moment, status, toy, unseen, tmp_path):
    start = "import signal, sys, lissom.cli; signal.signal(signal.SIGINT, signal.default_int_handler)"
    words = [sys.executable, "-c", f"{start}; {call}", "slim", toy, unseen, "-o", tmp_path / "out"]
    with subprocess.Popen(
        [*words, "--limit", "60", "--max-drop", "20"], stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr if moment in line)
        run.send_signal(number)
        run.communicate()
    assert run.returncode == status and lissom.load(tmp_path / "out").labels == toys.CLASSES


def convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)).to(memory_format=torch.channels_last)


def test_ctrl_c_in_distill_keeps_the_checkpoint_and_a_channels_last_student_resumes(tmp_path, monkeypatch):
    pixels = torch.randn(200, 3, 8, 8, generator=torch.manual_seed(1))
    teacher, backward = toys.shaken(convolutions()), Trainer._backward

    def run(out):
        return lissom.distill(teacher, convolutions(), pixels, epochs=4, optimizer="adamw", out=out, **QUIET)

    def interrupted(self, batch):
        if self.step == 8:
            os.kill(os.getpid(), signal.SIGINT)
        return backward(self, batch)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_backward", interrupted)
        assert "to resume" in run(tmp_path / "out").summary["notes"][0]
    signal.signal(signal.SIGINT, before)
    assert (tmp_path / "out.checkpoint").exists()
    resumed = run(tmp_path / "out")
    assert "Resumed" in resumed.summary["notes"][0] and not (tmp_path / "out.checkpoint").exists()
    torch.testing.assert_close(resumed.student.state_dict(), run(None).student.state_dict(), rtol=0, atol=0)
