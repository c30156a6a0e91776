import re
import shutil
from pathlib import Path

import pytest

from lissom.slimming import search

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/slimming.md", "docs/models.md", "docs/deploying.md"])
def test_the_python_examples_run(page, toy, photos, unseen, slimmed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "_STINTS", ())
    Path("photos").symlink_to(photos)
    Path("test-photos").symlink_to(unseen)
    shutil.copytree(slimmed, "slimmed")
    shutil.copy(unseen / "level" / "000.png", "photo.png")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec(re.sub(r'"timm/[^"]*"', "MODEL", "\n".join(examples)), {"MODEL": toy})
