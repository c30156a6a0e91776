import numpy as np
import pytest
import torch
import toys

from lissom.compress import pruning
from lissom.compress.distillation import Tutor
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Pool
from lissom.metrics.classification import Classifier
from lissom.training.loop import Recipe, Trainer, TrainingBatch

TERMS = {"error": torch.nn.functional.mse_loss}


def batches(count, teacher):
    for step in range(count):
        inputs = torch.randn(32, 3)
        yield TrainingBatch({"input": inputs}, teacher(step, inputs))


def test_a_student_learns_its_teacher():
    torch.manual_seed(0)
    teacher, student = torch.nn.Linear(3, 2).requires_grad_(False), torch.nn.Linear(3, 2)
    history = Trainer(student, TERMS, Recipe(300, 0.05)).run(batches(400, lambda step, x: teacher(x)))
    assert history.steps == 300
    torch.testing.assert_close(student.weight, teacher.weight, atol=0.01, rtol=0)


def test_steps_too_small_for_half_precision_still_add_up():
    student = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    one = torch.nn.init.ones_(student.weight).detach().clone()
    Trainer(student, TERMS, Recipe(400, 1e-3)).run([TrainingBatch({"input": one}, 0 * one)] * 400)
    # The mean rate is about half of the peak, and Adam's steps have the rate's size.
    assert student.weight.item() == pytest.approx(1 - 400 * 1e-3 / 2, abs=0.02)


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights():
    student = torch.nn.Linear(3, 2)
    history = Trainer(student, TERMS, Recipe(9, 0.05)).run(
        batches(9, lambda step, x: torch.full((32, 2), torch.nan if step == 4 else 0.0))
    )
    assert history.steps == 4 and history.diverged and student.weight.isfinite().all()


def test_recovery_moves_a_cut_model_towards_the_original_and_harms_neither():
    original = toys.encoder()
    cut = pruning.cut(original, {"blocks.1.mlp": range(40), "blocks.2.attention": [0, 1]})
    random = np.random.default_rng(0)
    preprocessing = ImagePreprocessing(3, (48, 48), (48, 48), mean=(0.5,) * 3, std=(0.25,) * 3)
    photos = [preprocessing.prepare(toys.stripes(toys.CLASSES[i % 5], random)) for i in range(160)]
    pool = Pool(preprocessing, [""] * 160, photos, np.full(160, -1))
    held_out = pool.batch(range(120, 160))
    with torch.no_grad():
        wanted, before = original(**held_out), cut(**held_out)
    metric = Classifier(wanted, "abcde")

    def recover():
        teacher = torch.no_grad()(lambda batch: original.features(**batch))
        return Tutor(teacher, pool.subset(range(120)), np.full(120, 1 / 120), metric, seed=0).recover(
            cut, 60
        )[0]

    after = recover()(**held_out)
    assert metric.divergence(after, wanted) < 0.3 * metric.divergence(before, wanted)
    assert torch.equal(recover()(**held_out), after)
    assert torch.equal(original(**held_out), wanted) and torch.equal(cut(**held_out), before)
