"""The report of `inspect`, in a real browser."""

import json
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
import toys
from playwright.sync_api import expect, sync_playwright

import lissom

QUIET = {"quiet": True, "device": "cpu"}
MARKUP = "<img src=x onerror=alert(1)></script> =1+1 $a$ 猫 नमस्ते 🙂"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, html, tmp_path):
    (file := tmp_path / "page.html").write_text(html, "utf-8")
    page, faults = browser.new_page(offline=True, viewport={"width": 1400, "height": 900}), []
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: faults.append(request) if request.url != file.as_uri() else None)
    page.goto(file.as_uri())
    frame = page.frames[-1]
    try:
        frame.wait_for_selector("body[data-ready]", timeout=10_000)
        yield frame
        for button in frame.locator("#findings button").all():
            button.click()
    finally:
        page.close()
        assert not faults


def colours(canvas):
    read = (
        "c => new Set(new Uint32Array(c.getContext('2d').getImageData(0, "
        "0, c.width, c.height).data.buffer)).size"
    )
    return canvas.evaluate(read)


@pytest.mark.parametrize("family", ["dinov2-swiglu-registers", "swin"])
def test_a_head_opens_on_the_photo_and_any_patch_can_ask(family, browser, tmp_path):
    photos = toys.draw_photos(tmp_path / "photos", {"level": 1}, 0)
    (photos / "level" / "000.png").rename(photos / "<b>&猫.png")
    result = lissom.inspect(toys.upstream(family), photos, mean=[0.5], std=[0.2], **QUIET)
    layer = result.maps().layers[1]
    with opened(browser, result.html, tmp_path) as page:
        page.get_by_label("Layer 1, head 1", exact=True).click()
        expect(page.locator("#maps .panel h3").first).to_have_text("Layer 1, head 1")
        canvas, readout = page.locator("#maps canvas.large"), page.locator("#maps .readout")
        assert colours(canvas) > 100 and "<b>&猫.png" in page.locator("#maps .drivers").inner_text()
        canvas.click(position={"x": 3, "y": 3})
        canvas.press("ArrowDown")
        expect(readout).to_contain_text("The patch in row 1, column 0")
        mass = 1 if family == "swin" else layer.weights[1, 5 + 6, 5:].sum()
        assert int(readout.inner_text().split("gives ")[1].split("%")[0]) == pytest.approx(100 * mass, abs=2)
        page.get_by_role("button", name="Layer 0", exact=True).click()
        expect(page.locator("#maps .side figure")).to_have_count(len(layer.heads) + 1)
        page.get_by_role("button", name="Rollout").click()
        expect(readout).to_contain_text("The output")


def test_text_stays_text_in_a_notebook_and_weights_are_the_models(browser, tmp_path):
    model = toys.saved_decoder("mixtral", tmp_path / "model")
    result = lissom.inspect(model, {MARKUP: [MARKUP], "plain": toys.sentences(9)}, layers="1-3", **QUIET)
    maps = result.maps()
    assert "".join(maps.tokens) == MARKUP and "" in maps.tokens
    with opened(browser, result._repr_html_(), tmp_path) as page:
        assert page.locator("img[src=x]").count() == 0 and "\ufffd" not in page.locator("body").inner_text()
        expect(page.locator("#maps .overview .cell")).to_have_count(12)
        page.get_by_label("Layer 1, head 1", exact=True).press("ArrowDown")
        page.locator(":focus").press("Enter")
        expect(page.locator("#maps .panel h3").first).to_have_text("Layer 2, head 1")
        assert colours(page.locator("#maps canvas.large")) > 10
        page.locator(".lines .column").first.locator("div").nth(5).hover()
        row, said = maps.layers[2].weights[1, 5], page.locator("#maps .readout").inner_text()
        assert f"to token {row.argmax()} " in said
        assert float(said.split("gives ")[1].split("%")[0]) == pytest.approx(100 * row.max(), abs=0.5)

        page.locator("#route .token").nth(3).click()
        experts = result.route().experts[0]
        expect(page.locator("#route .readout")).to_contain_text(f"goes to experts {experts[3, 0]} (")
        page.get_by_label(f"Expert {experts[3, 0]}", exact=True).click()
        assert (
            page.locator("#route .token[style*=opacity]").count() == (experts != experts[3, 0]).all(1).sum()
        )


def test_the_command_writes_the_folder_and_replaces_only_its_own(command, toy, unseen, spare, tmp_path):
    (photos := shutil.copytree(unseen, tmp_path / "photos")).joinpath("level", "broken.png").write_text("no")
    words = "inspect", toy, photos, "--sample", "3", "--device", "cpu", "-o"
    for extra in (("--figures", "pdf"), ("--limit", "12")):
        status, printed, _ = command(*words, tmp_path / "out", *extra)
        summary = json.loads((tmp_path / "out" / "summary.json").read_text())
        assert status == 0 and summary["findings"][0]["text"] in printed
        assert (tmp_path / "out" / "importance.pdf").exists() == ("pdf" in extra)
        assert "broken.png" in printed or len(summary["datasets"][0]["rows"]) == 12
    columns = (
        "dataset layer head entropy focus variance importance role previous_token duplicate_token induction"
    )
    assert [*pd.read_csv(tmp_path / "out" / "heads.csv")][:11] == columns.split()
    status, _, error = command(*words, spare)
    assert status == 2 and "did not write" in error and (spare / "model.onnx").exists()


@pytest.mark.parametrize(
    "words, message",
    [
        ((), "give DATA, or --text"),
        (("--text", "a"), "this one takes photos"),
        (("PHOTOS", "--layers", "2-9"), "--layers takes numbers from 0 to 3"),
        (("PHOTOS", "--no-attention"), "no experts"),
        (("PHOTOS", "--chat-template"), "does not apply"),
    ],
)
def test_bad_options_are_named(words, message, command, toy, unseen, tmp_path):
    status, _, error = command(
        "inspect", toy, *(unseen if word == "PHOTOS" else word for word in words), "-o", tmp_path / "out"
    )
    assert status == 2 and message in error and not (tmp_path / "out").exists()


def test_each_figure_is_matplotlibs(tmp_path):
    result = lissom.inspect(
        toys.decoder("olmoe"), {"$a$": [torch.arange(1, 9)], "_b": [torch.arange(9, 30)]}, **QUIET
    )
    shown = result.figure("entropy_map", dataset="_b").axes[0].images[0].get_array()
    assert shown.flatten().tolist() == result.heads.query("dataset == '_b'")["entropy"].tolist()
    assert (
        result.figure("head", layer=2, head=1).axes[0].images[0].get_array()
        == result.maps().layers[2].weights[1]
    ).all()
    for name in (
        "maps",
        "rollout",
        "similarity",
        "importance",
        "entropy_by_depth",
        "expert_shares",
        "divergence",
    ):
        result.figure(name).savefig(tmp_path / f"{name}.svg")
    with pytest.raises(lissom.OptionError, match="no figure"):
        result.figure("pie")
