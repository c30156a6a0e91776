import shutil
import sys
from pathlib import Path

import pytest
from toys import draw_photos, trained_toy

import lissom
from lissom import cli

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data():
    if not SHARED.is_dir():
        pytest.skip("the real photos are not beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The folder of a small ViT that was trained to tell stripes apart."""
    return trained_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """600 photos of four of the toy's five classes, one of which has 2% of them."""
    counts = {"upright": 196, "level": 196, "rising": 196, "checked": 12}
    return draw_photos(tmp_path_factory.mktemp("photos"), counts, seed=1)


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    counts = dict.fromkeys(("upright", "level", "rising", "checked"), 60)
    return draw_photos(tmp_path_factory.mktemp("unseen"), counts, seed=2)


@pytest.fixture(scope="session")
def result(toy, photos):
    return lissom.slim(
        toy, photos, only_classes=True, max_drop=3, protect="checked", device="cpu", quiet=True
    )


@pytest.fixture(scope="session")
def slimmed(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("out") / "slimmed")


@pytest.fixture
def spare(slimmed, tmp_path):
    """A copy of the slimmed folder that a test may damage."""
    return shutil.copytree(slimmed, tmp_path / "spare")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["lissom", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code or 0, *capsys.readouterr()

    return run
