import io

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, TensorDataset

import lissom
from lissom.data import sources, splits
from lissom.data.images import ImagePreprocessing, open_image
from lissom.data.labels import Classes
from lissom.data.pool import Reader
from lissom.data.sources import Source
from lissom.errors import UnreadableError
from lissom.models.from_timm import imagenet

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8))
PLAIN = ImagePreprocessing(3, (8, 8), (8, 8), mean=(0.5,) * 3, std=(0.5,) * 3)


def put(folder, *names):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        PICTURE.rotate(7 * index).save(folder / name, "PNG")
    return folder


@pytest.mark.parametrize(("size", "turn"), [((2000, 1504), 1), ((2000, 1504), 6), ((2001, 1504), 1)])
def test_a_large_jpeg_is_prepared_as_if_it_had_been_decoded_whole(tmp_path, size, turn):
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    photo, exif = Image.blend(PICTURE.resize(size, Image.NEAREST), Image.fromarray(noise), 0.2), Image.Exif()
    exif[0x0112] = turn
    photo.save(tmp_path / "large.jpg", exif=exif, quality=90)
    own = ImagePreprocessing(3, (112, 112), (128, 128), "crop", "bicubic", (0.5,) * 3, (0.5,) * 3)
    whole = ImageOps.exif_transpose(Image.open(tmp_path / "large.jpg"))
    transforms = torchvision.transforms
    wanted = transforms.CenterCrop(112)(transforms.Resize(128, Image.BICUBIC)(whole))
    errors = np.abs(own.prepare(tmp_path / "large.jpg").transpose(1, 2, 0) - np.asarray(wanted, float))
    assert errors.mean() < (0.5 if size[0] % 2 == 0 else 1e-9)
    assert max(open_image(tmp_path / "large.jpg", 128).size) == (500 if size[0] % 2 == 0 else 2001)


def test_exif_rotation_is_applied_to_files_and_open_images(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert open_image(tmp_path / "turned.png").tobytes() == PICTURE.tobytes()
    assert open_image(Image.open(tmp_path / "turned.png")).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_are_scaled_not_clipped(suffix, tmp_path):
    grey = np.asarray(PICTURE.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / f"deep.{suffix}")
    np.testing.assert_array_equal(np.asarray(open_image(tmp_path / f"deep.{suffix}"))[..., 1], grey)


def test_what_is_transparent_is_white_and_cmyk_keeps_its_colours():
    assert open_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(Image.new("CMYK", (2, 2), (0, 255, 255, 0))).getpixel((0, 0)) == (255, 0, 0)


def test_a_sliver_is_refused_before_it_fills_the_memory():
    with pytest.raises(UnreadableError, match="too thin"):
        ImagePreprocessing(3, (224, 224), (256, 256), "crop", mean=(0,) * 3, std=(1,) * 3).prepare(
            Image.new("L", (60000, 1))
        )


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "TIFF", "JPEG2000", "GIF"])
@pytest.mark.filterwarnings("ignore")
def test_damage_anywhere_in_a_photo_makes_it_unreadable_at_worst(kind):
    PICTURE.save(file := io.BytesIO(), kind)
    whole, unreadable = file.getvalue(), 0
    for at in range(0, len(whole), len(whole) // 40):
        try:
            open_image(io.BytesIO(whole[:at] + bytes(24) + whole[at + 24 :]))
        except UnreadableError:
            unreadable += 1
    assert unreadable


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Failed to decode frame 0: Out of memory")])
def test_running_out_of_memory_is_not_damage(error):
    class Failing(io.BytesIO):
        def read(self, *_):
            raise error

    with pytest.raises(MemoryError):
        open_image(Failing())


def test_a_data_set_that_decodes_a_damaged_photo_goes_on(tmp_path):
    (put(tmp_path, "ant/a.png") / "ant" / "b.png").write_text("not a photo")
    reader = Reader(PLAIN, threads=1)
    assert len(reader.read(Source().read(torchvision.datasets.ImageFolder(tmp_path)), np.zeros(2))) == 1
    assert list(reader.unreadable) == ["#1"]


def test_every_awkward_image_is_read(real_data):
    examples = Source().read(real_data / "awkward-images")
    reader = Reader(PLAIN, threads=2)
    reader.read(examples, np.zeros(len(examples)))
    assert len(examples) == 28 and not reader.unreadable


def test_subfolders_are_labels_and_litter_is_not_data(tmp_path):
    put(
        tmp_path,
        "cat/a.JPG",
        "cat/deep/b.png",
        "собака/c.webp",
        "loose.png",
        "cat/._a.jpg",
        ".cache/d.png",
        "Thumbs.db",
    )
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert [example.label for example in Source().read(tmp_path)] == ["cat", "cat", None, "собака"]


def test_train_and_val_are_splits_not_classes(tmp_path):
    put(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/cat/c.png", "test/cat/d.png")
    train, check = Source().read_with_check(tmp_path, None)
    assert [[example.label for example in part] for part in (train, check)] == [["cat", "dog"], ["cat"]]
    with pytest.raises(lissom.DataError, match="splits, not classes"):
        Source().read(tmp_path)


def test_train_can_be_a_class(tmp_path):
    train, check = Source().read_with_check(put(tmp_path, "train/a.png", "bus/b.png"), None)
    assert [example.label for example in train] == ["bus", "train"] and check is None


PIXELS, LABELS = torch.randn(5, 3, 8, 8), torch.tensor([2, 0, 1, 1, 0])


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS, LABELS),
        (PIXELS.numpy(), LABELS.tolist()),
        (list(PIXELS), LABELS.numpy()),
        list(zip(PIXELS, LABELS, strict=True)),
        TensorDataset(PIXELS, LABELS),
        DataLoader(TensorDataset(PIXELS, LABELS), batch_size=2),
        DataLoader(
            [{"pixel_values": x, "labels": y} for x, y in zip(PIXELS, LABELS, strict=True)], batch_size=3
        ),
    ],
)
def test_every_kind_of_python_data_gives_the_same_examples(data):
    examples = Source().read(data)
    assert [example.label for example in examples] == LABELS.tolist()
    assert torch.equal(
        PLAIN.collate([PLAIN.prepare(example.fetch()) for example in examples])["pixel_values"], PIXELS
    )


@pytest.mark.parametrize(
    "data", [["a.png", "b.png"], [("a.png", "cat"), ("b.png", "dog")], [PIXELS[0], PIXELS[1]]]
)
def test_two_inputs_are_not_taken_for_inputs_and_labels(data):
    assert len(Source().read(data)) == 2 and Source().read(data)[1].name in ("b.png", "#1")


def test_a_data_sets_own_class_names_are_used(tmp_path):
    folder = torchvision.datasets.ImageFolder(put(tmp_path, "ant/a.png", "bee/b.png"))
    assert [example.label for example in Source().read(torch.utils.data.Subset(folder, [1]))] == ["bee"]


def test_a_long_sorted_stream_is_thinned_without_losing_a_class(monkeypatch):
    monkeypatch.setattr(sources, "MAX_STREAMED", 200)
    labels = np.repeat([0, 1, 2], [1200, 5, 600])
    counts = np.bincount([example.label for example in Source().read(("x", label) for label in labels)])
    assert counts.sum() <= 200 and counts[1] == 5 and counts[0] == pytest.approx(2 * counts[2], rel=0.25)


def test_broken_and_duplicate_photos_are_counted_and_left_out(tmp_path):
    put(tmp_path, "a.png", "b.png")
    Image.open(tmp_path / "a.png").save(tmp_path / "copy.bmp")
    (tmp_path / "cut.png").write_bytes((tmp_path / "b.png").read_bytes()[:90])
    reader = Reader(PLAIN, threads=2)
    assert len(reader.read(Source().read(tmp_path), np.zeros(4))) == 2
    assert reader.duplicates == 1 and list(reader.unreadable) == [str(tmp_path / "cut.png")]


@pytest.mark.parametrize(
    "label", ["n02099601", "N02099601", "Golden_Retriever", "golden retriever", "207", "0207", 207]
)
def test_labels_match_by_name_wordnet_id_or_index(label):
    assert imagenet().find(label) == 207
    assert imagenet().only([5, 207]).find(label) == 1


def test_a_name_wins_over_an_index():
    classes = Classes.named(["0", "1", "10", "2"])
    assert (classes.find("2"), classes.find(2)) == (3, 2)


def test_unknown_and_ambiguous_labels_are_errors():
    with pytest.raises(lissom.DataError, match=r"did you mean 'beagle'.*`no_labels`"):
        imagenet().find("beaglee")
    with pytest.raises(lissom.DataError, match=r"several classes.*134.*517"):
        imagenet().find("crane")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffant\r\nbée\r\n\r\n"),
        ("a.json", '["ant", "bée"]'),
        ("a.json", '{"1": "bée", "0": "ant"}'),
    ],
)
def test_label_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert Classes.named("01").renamed(tmp_path / name).names == ("ant", "bée")


def test_samples_and_splits_are_even_on_sorted_unbalanced_data():
    strata = np.repeat([0, 1, 2, 3], [2000, 1000, 20, 1])
    counts = np.bincount(strata[splits.draw(strata, 313, seed=0)])
    assert counts.tolist() == [200, 100, 12, 1]
    assert [np.sum(strata[part] == 2) for part in splits.three_ways(strata, 0.25, 0.25, seed=0)] == [10, 5, 5]


def test_every_split_gets_its_share_of_near_ties():
    ease = np.random.default_rng(0).random(1000)
    parts = splits.three_ways(np.zeros(1000), 0.2, 0.4, 0, ease)
    assert [np.isin(ease.argsort()[:40], part).sum() for part in parts] == [16, 8, 16]


def test_a_group_stays_in_one_split():
    groups = np.random.default_rng(0).integers(50, size=1000)
    parts = splits.three_ways(np.arange(1000) % 3, 0.2, 0.4, 0, None, groups)
    assert [len(set(groups[part])) for part in parts] == [20, 10, 20] and sum(map(len, parts)) == 1000
