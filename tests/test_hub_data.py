import shutil
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import toys
from PIL import Image

import lissom
from lissom.data.columns import Columns
from lissom.data.images import open_image
from lissom.data.sources import Source


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def reviews(tmp_path):
    (place := tmp_path / "reviews").mkdir()
    features = datasets.Features(
        {"body": datasets.Value("string"), "mood": datasets.ClassLabel(names=["bad", "good"])}
    )
    for split, rows in {
        "train": {"body": ["NA", "007"], "mood": [1, 0]},
        "test": {"body": ["x"], "mood": [-1]},
    }.items():
        datasets.Dataset.from_dict(rows, features).to_parquet(place / f"{split}.parquet")
    return place


def read(data, text=None):
    return [(example.fetch(), example.label) for example in Source(Columns(text, is_text=True)).read(data)]


def test_each_data_set_has_its_own_split_and_columns(reviews):
    assert read(f"hf:{reviews},text=body,label=mood") == [("NA", "good"), ("007", "bad")]
    assert read(f"hf:{reviews},split=test,label=mood", text="body") == [("x", None)]


def test_photos_give_what_their_folder_does_and_a_broken_one_keeps_its_row(toy, tmp_path):
    photos = toys.draw_photos(tmp_path / "photos", {"level": 3, "rising": 3}, seed=0)
    expected = lissom.run(toy, photos)
    (photos / "rising" / "zzz.png").write_text("not a photo")
    table = lissom.run(toy, f"hf:{photos}")
    pd.testing.assert_frame_equal(
        table[["label", "probability"]][:6], expected[["label", "probability"]], atol=1e-4
    )
    assert table["error"].notna().tolist() == [False] * 6 + [True]
    assert lissom.compare(toy, toy, data=f"hf:{photos}").classes["class"].tolist() == ["level", "rising"]


def test_photos_in_a_zip_give_what_their_folder_does(tmp_path):
    photos = toys.draw_photos(tmp_path / "photos", {"level": 2, "rising": 2}, seed=0)
    shutil.make_archive(tmp_path / "set" / "photos", "zip", tmp_path, "photos")
    zipped, plain = (
        sorted((one.label, open_image(one.fetch()).tobytes()) for one in Source().read(data))
        for data in (f"hf:{tmp_path / 'set'}", photos)
    )
    assert zipped == plain


def test_photos_in_a_table_with_other_column_names(toy, tmp_path):
    pictures = [Image.fromarray(toys.stripes(name, np.random.default_rng(0))) for name in toys.CLASSES]
    (tmp_path / "set").mkdir()
    datasets.Dataset.from_dict({"scan": pictures, "kind": toys.CLASSES}).to_parquet(
        tmp_path / "set" / "test.parquet"
    )
    data = f"hf:{tmp_path / 'set'},image=scan,label=kind"
    assert [example.label for example in Source().read(data)] == toys.CLASSES
    np.testing.assert_allclose(lissom.load(toy).predict(data), lissom.load(toy).predict(pictures), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [(",splat=test", "write hf:NAME"), (",split=dev", "cannot load"), ("", "no column 'text'")],
)
def test_a_mistake_is_named(options, message, reviews):
    with pytest.raises(lissom.DataError, match=message):
        read(f"hf:{reviews}{options}")


def test_the_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(lissom.DataError, match="pip install datasets"):
        read("hf:anything")
