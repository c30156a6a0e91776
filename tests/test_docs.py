import inspect
import re
import shutil
from pathlib import Path

import pytest
import toys

import lissom
from lissom.api.distill import DistillResult
from lissom.api.load import LoadedModel

ROOT = Path(__file__).parents[1]


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_examples_run(page, toy, photos, unseen, slimmed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(photos)
    Path("test-photos").symlink_to(unseen)
    shutil.copytree(slimmed, "slimmed")
    shutil.copy(unseen / "level" / "000.png", "photo.png")
    examples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert examples
    given = {"MODEL": toy, "MIXTURE": toys.saved_decoder("mixtral", tmp_path / "mixture")}
    given |= {"reviews": toys.sentences(30), "code": toys.sentences(30, seed=1)}
    # A toy needs larger batches to gain from its gates.
    examples = [re.sub(r"minutes=1\b", "minutes=1, batch_size=64", text) for text in examples]
    examples = [
        text.replace("only_classes=True)\nresult", "only_classes=True, limit=30)\nresult")
        for text in examples
    ]
    exec(re.sub(r'"timm/[^"]*"', "MODEL", "\n".join(examples)), given)


def test_an_editor_can_read_every_public_signature():
    functions = [one for name in lissom.__all__ if inspect.isfunction(one := getattr(lissom, name))]
    assert lissom.tune in functions
    for one in (*functions, LoadedModel.decisions, DistillResult):
        assert inspect.signature(one).parameters
