import json
import uuid

import numpy as np
import pandas as pd
import pytest
import toys
from PIL import Image

from lissom.data.images import ImagePreprocessing
from lissom.data.near_duplicates import groups_of
from lissom.data.pool import Pool
from lissom.data.texts import TextPreprocessing

TEXTS = TextPreprocessing(512, 512, 300, 0, tokenizer=toys.byte_tokenizer().backend_tokenizer.to_str())
PHOTOS = ImagePreprocessing(3, (64, 64), (64, 64), mean=(0.5,) * 3, std=(0.5,) * 3)


def groups(items, takes=TEXTS):
    return groups_of(Pool(takes, [], [*map(takes.prepare, items)], np.zeros(len(items))))[0]


def prose(count, words=9):
    random = np.random.default_rng(0)
    vocabulary = ["".join(random.choice([*"abcdefghijk"], 5)) for _ in range(300)]
    return [" ".join(random.choice(vocabulary, words)) for _ in range(count)]


@pytest.mark.parametrize(
    "filled",
    [
        lambda text, random: f"{text} (reference {random.integers(10**8)})",
        lambda text, random: f"Ticket AX-{random.integers(999)}-{random.integers(10**6)}: {text}",
        lambda text, random: f"{text} {uuid.UUID(bytes=random.bytes(16)).hex}",
        lambda text, random: f"Dear {''.join(random.choice([*'lmnopq'], 6))}, {text}",
    ],
)
def test_texts_from_one_template_are_one_group(filled):
    random = np.random.default_rng(0)
    found = groups([filled(text, random) for text in prose(40) for _ in range(30)]).reshape(40, 30)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 40


def test_a_long_signature_that_all_texts_share_joins_none():
    texts = [f"{text}. {prose(301, 40)[0]}" for text in prose(300)[5:]]
    assert len(set(groups(texts))) == len(texts)


def test_rows_of_numbers_are_not_one_template():
    random = np.random.default_rng(0)
    assert len(set(groups([json.dumps(random.integers(999, size=8).tolist()) for _ in range(100)]))) == 100


def test_frames_of_a_panning_camera_are_one_group():
    random, frames = np.random.default_rng(0), []
    for _ in range(12):
        scene = Image.fromarray(random.integers(256, size=(5, 8, 3), dtype=np.uint8)).resize((200, 128), 3)
        frames += [scene.crop((left, 0, left + 128, 128)) for left in range(0, 40, 2)]
    found = groups(frames, PHOTOS).reshape(12, 20)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 12


def test_simple_pictures_that_are_alike_by_chance_stay_apart():
    random = np.random.default_rng(0)
    pictures = [toys.stripes(kind, random) for kind in toys.CLASSES * 120]
    assert len(set(groups(pictures, PHOTOS))) > 0.9 * len(pictures)


def test_ordinary_data_is_nearly_all_independent(real_data):
    texts = pd.read_csv(real_data / "sst2" / "train.csv")["text"][:1500].tolist()
    photos = sorted((real_data / "flowers" / "train").rglob("*.jpg"))[::3]
    assert len(set(groups(texts))) > 0.98 * len(texts) and len(set(groups(photos, PHOTOS))) > 0.95 * len(
        photos
    )
