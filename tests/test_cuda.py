import numpy as np
import pytest
import torch
import toys

import lissom

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_model_slimmed_on_a_gpu_gives_the_same_answers_on_a_cpu(toy, photos, unseen, tmp_path):
    lissom.slim(toy, photos, out=tmp_path / "out", device="cuda", batch_size=64, max_drop=3, quiet=True)
    on_gpu, on_cpu = (
        lissom.load(tmp_path / "out", device=device).predict(unseen) for device in ("cuda", "cpu")
    )
    assert (on_gpu.argmax(1) == on_cpu.argmax(1)).mean() > 0.98


def test_a_text_model_slimmed_on_a_gpu_gives_the_same_answers_on_a_cpu(tmp_path):
    model, texts = toys.upstream("mpnet-embedder").body, toys.sentences(400)
    lissom.slim(model, texts, out=tmp_path / "out", tokenizer=toys.tokenizer(), device="cuda", quiet=True)
    on_gpu, on_cpu = (
        lissom.load(tmp_path / "out", device=device).predict(texts) for device in ("cuda", "cpu")
    )
    assert np.median(np.linalg.norm(on_gpu - on_cpu, axis=1) / np.linalg.norm(on_cpu, axis=1)) < 0.05
