import numpy as np
import pytest
import torch
import toys

from lissom.compress import pruning
from lissom.compress.distillation import Distiller, Student
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Pool
from lissom.metrics.classification import Classifier
from lissom.training.loop import Trainer, TrainingBatch, TrainingConfig
from lissom.training.ridge import solve_ridge
from lissom.training.teacher_cache import TeacherCache

TERMS = {"error": torch.nn.functional.mse_loss}


def batches(count, teacher):
    for step in range(count):
        inputs = torch.randn(32, 3)
        yield TrainingBatch({"input": inputs}, teacher(step, inputs))


def test_a_student_learns_its_teacher():
    torch.manual_seed(0)
    teacher, student = torch.nn.Linear(3, 2).requires_grad_(False), torch.nn.Linear(3, 2)
    history = Trainer(student, TERMS, TrainingConfig(300, 0.05)).run(batches(400, lambda step, x: teacher(x)))
    assert history.steps == 300
    torch.testing.assert_close(student.weight, teacher.weight, atol=0.01, rtol=0)


def test_steps_too_small_for_half_precision_still_add_up():
    student = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    one = torch.nn.init.ones_(student.weight).detach().clone()
    Trainer(student, TERMS, TrainingConfig(400, 1e-3)).run([TrainingBatch({"input": one}, 0 * one)] * 400)
    # The mean rate is about half of the peak, and Adam's steps have the rate's size.
    assert student.weight.item() == pytest.approx(1 - 400 * 1e-3 / 2, abs=0.02)


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights():
    student = torch.nn.Linear(3, 2)
    history = Trainer(student, TERMS, TrainingConfig(9, 0.05)).run(
        batches(9, lambda step, x: torch.full((32, 2), torch.nan if step == 4 else 0.0))
    )
    assert history.steps == 4 and history.diverged and student.weight.isfinite().all()


def test_distillation_moves_a_cut_model_towards_the_original_and_harms_neither():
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

    def distilled():
        teacher = torch.no_grad()(lambda batch: original.features(**batch))
        distiller = Distiller(teacher, pool.subset(range(120)), np.full(120, 1 / 120), metric, 16, seed=0)
        return distiller.distill(Student(cut), 60, 0, lambda step: False)[0]

    after = distilled()(**held_out)
    assert metric.divergence(after, wanted) < 0.3 * metric.divergence(before, wanted)
    assert torch.equal(distilled()(**held_out), after)
    assert torch.equal(original(**held_out), wanted) and torch.equal(cut(**held_out), before)


@pytest.mark.parametrize(("room", "calls"), [(10**6, 3), (1, 5), (0, 6)])
def test_the_teacher_cache_gives_each_input_its_own_output_whatever_room_it_has(room, calls):
    seen = []
    cache = TeacherCache(lambda batch: seen.append(batch) or [2 * batch["x"], -batch["x"]], room)
    for keys in ([0, 1], [1, 2], [1, 0], [2, 0, 2], [3], [3, 1]):
        x = torch.tensor(keys)[:, None].float()
        torch.testing.assert_close(cache.outputs({"x": x}, keys), [2 * x, -x])
    assert len(seen) == calls


def test_a_ridge_is_least_squares_with_rows_added():
    x, y = torch.randn(2, 30, 4, generator=torch.manual_seed(0), dtype=torch.float64)
    added = torch.linalg.lstsq(torch.cat([x, 3 * torch.eye(4)]), torch.cat([y, torch.zeros(4, 4)])).solution
    torch.testing.assert_close(solve_ridge(x.T @ x, x.T @ y, 9), added)
