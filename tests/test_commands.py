import csv
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import toys

import lissom


def test_slim_writes_the_folder_and_a_short_summary(command, toy, photos, tmp_path):
    status, out, err = command(
        "slim", toy, photos, "-o", tmp_path / "out", "--limit", 20, "--mean", "0.5", "--device", "cpu"
    )
    assert status == 0 and "left]" in err and len(out.splitlines()) < 16
    assert "the original in PyTorch" in out and "mean 0.5, 0.5, 0.5" in out
    files = {"lissom.json", "model.safetensors", "model.onnx", "runtime.json", "summary.json", "report.html"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == files


def test_compare_equals_a_direct_count(command, toy, slimmed, unseen, tmp_path):
    comparison = lissom.compare(toy, slimmed, data=unseen, only_classes=True)
    model = lissom.load(slimmed)
    truth = [model.labels.index(path.parent.name) for path in sorted(unseen.rglob("*.png"))]
    before = lissom.load(toy).predict(unseen)[:, [0, 2, 3, 4]].argmax(1)
    after = model.predict(unseen).argmax(1)
    assert comparison.table["accuracy"].tolist() == pytest.approx(
        [100 * np.mean(a == truth) for a in (before, after)]
    )
    assert comparison.table["agreement"].tolist() == pytest.approx([100, 100 * np.mean(before == after)])
    assert comparison.classes["inputs"].tolist() == [60] * 4 and "<iframe" in comparison._repr_html_()
    status, out, err = command(
        "compare", toy, slimmed, "--data", unseen, "--limit", 16, "-o", tmp_path / "c.html"
    )
    assert f"Running {slimmed}" in err and "Timing the models" in err
    assert (
        status == 0
        and "speedup_same_runtime" in out
        and "--only-classes" in (tmp_path / "c.html").read_text()
    )


def test_run_keeps_a_row_for_a_broken_photo(command, slimmed, unseen, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    inputs = [unseen / "level" / "000.png", tmp_path / "broken.jpg", unseen / "upright" / "000.png"]
    status, out, err = command("run", slimmed, *inputs)
    rows = list(csv.DictReader(io.StringIO(out)))
    model = lissom.load(slimmed)
    first, last = (model.labels[place] for place in model.predict(inputs[::2]).argmax(1))
    assert status == 1 and "1 of 3" in err
    assert [(row["label"], bool(row["error"])) for row in rows] == [(first, False), ("", True), (last, False)]
    command("run", slimmed, *inputs, "-o", tmp_path / "out.npy")
    logits = np.load(tmp_path / "out.npy")
    assert np.isnan(logits[1]).all()
    np.testing.assert_array_equal(logits[::2], lissom.load(slimmed).predict(inputs[::2]))
    assert command("run", slimmed, inputs[0], "-o", tmp_path / "out.jsonl", "--top", 2)[0] == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["label"] == first and row["probability"] > row["probability_2"] and row["error"] is None


def test_tune_records_its_choice(command, spare):
    (spare / "runtime.json").unlink()
    status, out, _ = command("tune", spare, "--batch-size", 2, "--device", "cpu")
    chosen = next(line for line in out.splitlines() if "chosen" in line)
    model = lissom.load(spare)
    assert status == 0 and model.runtime in chosen and model.workload.batch_size == 2


def test_users_text_stays_text(command, toy, tmp_path):
    names = ["=1+1", "<script>alert(1)", "\x1b[31m[bold]red", "<b>", "@e"]
    data = toys.draw_photos(tmp_path / "data", dict.fromkeys(toys.CLASSES, 2), seed=0)
    for old, new in zip(toys.CLASSES, names, strict=True):
        (data / old).rename(data / new)
    result = lissom.slim(toy, data, labels=names, out=tmp_path / "out", quiet=True, device="cpu")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;alert" in page and "<script" not in page and "\x1b" not in repr(result)
    out = command("run", tmp_path / "out", data)[1]
    assert "'=1+1" in out and "\x1b" not in out


def test_the_report_has_every_part_and_fetches_nothing(slimmed):
    page = (slimmed / "report.html").read_text()
    for part in (
        "Quality against time",
        "each lever bought",
        "left of each layer",
        "Quality by class",
        "Answers that changed",
    ):
        assert part in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)"', page))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("slim {toy} {empty} -o {out}", "no photos in"),
        ("slim {toy} {out} -o {out}", "does not exist"),
        ("slim {empty} {photos} -o {out}", "no config.json"),
        ("slim {toy} {photos} -o {photos}", "would replace the input"),
        ("slim {toy} {photos} -o {out} --mean grey", "--mean takes numbers"),
        ("slim {toy} {photos} -o {out} --minutes soon", "--minutes"),
        ("slim {toy} {photos}", "--out"),
        ("run {toy} {photos} -o {out}.xlsx", ".csv or"),
        ("compare {toy} --data {photos}", "two models"),
        ("tune {toy}", "no lissom.json"),
    ],
)
def test_an_error_is_one_line_and_status_2(words, message, command, toy, photos, tmp_path):
    places = {"toy": toy, "photos": photos, "empty": tmp_path, "out": tmp_path / "out"}
    status, out, err = command(*(word.format(**places) for word in words.split()))
    (line,) = (line for line in err.splitlines() if not line.startswith("[at most"))
    assert status == 2 and not out and line.startswith("lissom: ") and message in line
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_pytorch():
    code = "import sys, lissom.cli; assert 'torch' not in sys.modules; lissom.cli.main()"
    assert (
        "slim"
        in subprocess.run(
            [sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True
        ).stdout
    )


def test_run_writes_the_same_files_however_its_rows_are_parted(
    command, slimmed, unseen, tmp_path, monkeypatch
):
    (tmp_path / "broken.jpg").write_text("not a photo")
    inputs = [*[tmp_path / "broken.jpg"] * 3, unseen / "level"]
    written = []
    for rows in (4096, 3):
        monkeypatch.setattr("lissom.api.run._ROWS_A_PART", rows)
        files = [tmp_path / f"{rows}.{suffix}" for suffix in ("csv", "jsonl", "npy")]
        shown = [command("run", slimmed, *inputs, *out)[1] for out in ([], *(["-o", file] for file in files))]
        written.append([shown, *(file.read_bytes() for file in files)])
    assert written[0] == written[1]
    assert len(np.load(files[2])) == len(pd.read_csv(files[0])) == 3 + len([*(unseen / "level").iterdir()])


def test_a_name_that_is_not_utf8_is_spelt_out(command, toy, unseen, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    (photos / os.fsdecode(b"caf\xe9.png")).write_bytes((unseen / "level" / "000.png").read_bytes())
    (photos / os.fsdecode(b"cass\xe9.png")).write_text("not a photo")
    assert command("run", toy, photos, "-o", tmp_path / "out.csv")[0] == 1
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["input"][0].endswith(r"caf\udce9.png") and table["error"].notna().tolist() == [False, True]
    assert command("inspect", toy, photos, "-o", tmp_path / "seen", "--quiet")[0] == 0
