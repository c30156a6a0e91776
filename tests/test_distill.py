import copy
import json
import random

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import toys
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import lissom
from lissom.metrics.divergences import kl_divergence
from lissom.training import losses
from lissom.training.distill import epochs
from lissom.training.distill.splits import DistillReader
from lissom.training.loop import Trainer

QUIET = {"quiet": True, "device": "cpu"}


def network(hidden, outputs=3, seed=0, middle=()):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), *middle, nn.Linear(hidden, outputs))


def points(count=600):
    return 2 * torch.randn(count, 6, generator=torch.Generator().manual_seed(1))


def same_weights(one, other):
    return all(torch.equal(tensor, other[name]) for name, tensor in one.items())


def test_own_modules_are_distilled_saved_and_the_teacher_left_alone(tmp_path):
    teacher, student = network(16, middle=(nn.BatchNorm1d(16), nn.Dropout())).train(), network(32, seed=1)
    before, inputs = copy.deepcopy(teacher.state_dict()), points(2000)
    state = torch.get_rng_state()
    result = lissom.distill(teacher, student, inputs, out=tmp_path / "out", **QUIET)
    assert torch.equal(state, torch.get_rng_state()) and result.student is student
    assert teacher.training and same_weights(before, teacher.state_dict())
    assert all(tensor.grad is None and tensor.requires_grad for tensor in teacher.parameters())

    fresh, own = 2 * torch.randn(500, 6), network(32, seed=5)
    assert (student(fresh).argmax(1) == teacher.eval()(fresh).argmax(1)).float().mean() > 0.93
    own.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    (graph,) = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run(
        None, {"pixel_values": fresh.numpy()}
    )
    np.testing.assert_allclose(graph, own(fresh).detach(), atol=1e-5)
    np.testing.assert_allclose(lissom.load(tmp_path / "out").predict(fresh), graph, atol=0.03)
    best = min(result.summary["epochs"], key=lambda epoch: epoch["held_out_loss"])
    assert result.summary["best_epoch"] == best["number"] and "Teacher and student" in result.html


def test_at_temperature_one_the_loss_is_the_classic_batch_mean_kl():
    ours, theirs = torch.randn(2, 7, 5)
    (term,) = losses.terms_for("classes", 1.0, 0.0, False, theirs).values()
    classic = nn.KLDivLoss(reduction="batchmean")(ours.log_softmax(1), theirs.softmax(1))
    torch.testing.assert_close(term([ours], losses.Targets(theirs, (), None)), classic)


def test_true_labels_can_overrule_the_teacher():
    inputs, student = points(), network(16, seed=1)
    labels = (inputs[:, 0] > 0).long()
    result = lissom.distill(network(8), student, (inputs, labels), label_weight=1, **QUIET)
    assert result.summary["quality"]["score"] > 90 > result.summary["quality"]["original"]


class Jittered(Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, row):
        return points(300)[row] + (torch.randn(6) + np.random.rand() if random.random() < 0.5 else 0), 0


@pytest.mark.parametrize(
    "data, once",
    [
        (lambda: points(300), True),
        (lambda: DataLoader(TensorDataset(points(300)), 16, shuffle=True), True),
        (lambda: DataLoader(TensorDataset(points(300)), 16, sampler=SubsetRandomSampler(range(200))), True),
        (lambda: DataLoader(Jittered(), 16, shuffle=True), False),
        (Jittered, False),
    ],
)
def test_every_target_is_the_teachers_for_that_very_input(data, once, monkeypatch):
    teacher, seen, runs, backward = network(8), [], [], Trainer._backward
    teacher.register_forward_hook(lambda _, inputs, outputs: runs.append(len(outputs)))
    monkeypatch.setattr(
        Trainer,
        "_backward",
        lambda self, train_batch: seen.append(train_batch) or backward(self, train_batch),
    )
    lissom.distill(teacher, network(8, seed=1), data(), epochs=4, **QUIET)
    asked = sum(runs)
    for train_batch in seen:
        torch.testing.assert_close(
            train_batch.targets.outputs, teacher(train_batch.inputs["pixel_values"]).detach()
        )
    assert len(seen) >= 16 and (asked <= 350) == once


class Killed(BaseException):
    pass


@pytest.mark.parametrize("data", [lambda: points(300), lambda: DataLoader(Jittered(), 32, shuffle=True)])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(data, tmp_path, monkeypatch):
    def run(out, seed):
        student = network(16, seed=seed, middle=(nn.BatchNorm1d(16), nn.Dropout(0.1)))
        return lissom.distill(
            network(8), student, data(), out=tmp_path / out, epochs=4, hidden={"1": "1"}, **QUIET
        )

    unbroken, backward = run("unbroken", 1), Trainer._backward
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(epochs, "CHECKPOINT_SECONDS", 0)

        def dying(self, train_batch):
            if self.step == 21:
                raise Killed
            return backward(self, train_batch)

        patch.setattr(Trainer, "_backward", dying)
        run("killed", 1)
    assert not (tmp_path / "killed").exists()
    with pytest.raises(lissom.OutputError, match="other models, data or options"):
        lissom.distill(network(8), network(16), data(), out=tmp_path / "killed", **QUIET)
    resumed = run("killed", 2)
    assert "Resumed" in resumed.summary["notes"][0] and not (tmp_path / "killed.checkpoint").exists()
    assert same_weights(unbroken.student.state_dict(), resumed.student.state_dict())


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_state(monkeypatch):
    backward = Trainer._backward

    def poisoned(self, train_batch):
        return backward(
            self,
            train_batch._replace(
                inputs={"pixel_values": train_batch.inputs["pixel_values"] / (self.step != 5)}
            ),
        )

    monkeypatch.setattr(Trainer, "_backward", poisoned)
    result = lissom.distill(network(8), network(8, seed=1, middle=[nn.BatchNorm1d(8)]), points(), **QUIET)
    assert "not finite at step 6" in result.summary["notes"][0]
    assert all(tensor.isfinite().all() for tensor in result.student.state_dict().values())


@pytest.mark.parametrize(
    "student, options, message",
    [
        (lambda teacher: network(8, outputs=4), {}, r"shape \(4,\) and the teacher \(3,\)"),
        (lambda teacher: network(8).requires_grad_(False), {}, "no parameter"),
        (lambda teacher: nn.Identity(), {}, "no parameter"),
        (lambda teacher: teacher, {}, "shares weights"),
        (lambda teacher: nn.Linear(5, 3), {}, "fails on inputs"),
        (lambda teacher: network(8), {"hidden": {"nine": "0"}}, "no module 'nine'"),
        (lambda teacher: network(8), {"label_weight": 0.5}, "needs labels"),
    ],
)
def test_a_student_that_cannot_learn_is_refused_before_training(student, options, message, monkeypatch):
    monkeypatch.setattr(Trainer, "run", None)
    with pytest.raises(lissom.LissomError, match=message):
        lissom.distill(teacher := network(8), student(teacher), points(), **options, **QUIET)


def test_embeddings_of_another_width_get_a_projection():
    result = lissom.distill(
        teacher := network(8, outputs=10),
        network(32, outputs=16, seed=1),
        points(),
        match="embedding",
        **QUIET,
    )
    assert torch.cosine_similarity(result.model(points(50)), teacher(points(50))).mean() > 0.97


def test_a_student_with_no_graph_keeps_its_weights(tmp_path):
    class Odd(nn.Linear):
        def forward(self, x):
            return torch.special.erfinv(super().forward(x).tanh() / 2)

    result = lissom.distill(
        network(8), student := Odd(6, 3), points(), out=tmp_path / "out", epochs=1, **QUIET
    )
    assert "only its weights" in str(result) and same_weights(
        student.state_dict(), load_file(tmp_path / "out" / "model.safetensors")
    )


@pytest.mark.parametrize("kind", ["convolutional", "lissom"])
def test_the_command_fits_a_named_students_head_and_preprocessing(
    kind, command, toy, slimmed, photos, unseen, tmp_path
):
    if kind == "convolutional":
        torch.manual_seed(0)
        model = timm.create_model("test_resnet")
        model.pretrained_cfg |= {"input_size": (3, 40, 40), "crop_pct": 1.0, "mean": (0.1,) * 3}
        timm.models._hub.save_for_hf(model, slimmed := tmp_path / "student", safe_serialization=True)
    status, printed, progress = command(
        "distill", toy, slimmed, photos, "--epochs", 10, "--device", "cpu", "-o", out := tmp_path / "out"
    )
    assert (
        status == 0
        and "Epoch 4: mean loss" in progress
        and ("central 40x40" in printed) == (kind == "convolutional")
    )
    assert lissom.load(out).labels == toys.CLASSES
    (stage,) = json.loads((out / "lissom.json").read_text())["stages"]
    assert (stage["spec"] is None) == (kind == "convolutional")
    table = lissom.run(out, unseen / "level")
    assert table["label"].mode().item() == "level"
    assert lissom.compare(toy, out, data=unseen).table["accuracy"][1] > 55


def test_hugging_face_text_models_learn_from_raw_text():
    teacher = toys.upstream("bert")
    config = transformers.ElectraConfig(**toys._BERT | {"num_hidden_layers": 1}, embedding_size=16)
    student = transformers.ElectraForSequenceClassification(config)
    hidden = {"electra.encoder.layer.0": "bert.encoder.layer.3"}
    result = lissom.distill(
        teacher,
        student,
        texts := toys.sentences(300),
        tokenizer=toys.tokenizer(),
        hidden=hidden,
        epochs=4,
        **QUIET,
    )
    epochs = result.summary["epochs"]
    expected = student(**toys.tokenizer()(texts[:9], padding=True, return_tensors="pt")).logits
    assert epochs[-1]["held_out_loss"] < 0.8 * epochs[0]["held_out_loss"]
    np.testing.assert_allclose(result.model.predict(texts[:9]), expected.detach(), atol=0.05)


def test_a_language_model_learns_anothers_next_tokens(tmp_path):
    teacher, student = (toys.saved_decoder(family, tmp_path / family) for family in ("granitemoe", "gpt2"))
    result = lissom.distill(
        teacher, student, toys.sentences(300), learning_rate=0.01, out=tmp_path / "out", **QUIET
    )
    ids = toys.byte_tokenizer()(toys.sentences(1, seed=9)[0], return_tensors="pt").input_ids
    wanted, before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(one)(ids).logits[0]
        for one in (teacher, student, tmp_path / "out")
    )
    assert kl_divergence(after, wanted, 1) < 0.5 * kl_divergence(before, wanted, 1)
    assert result.summary["quality"]["measure"] == "perplexity"


def test_a_rare_class_is_mostly_trained_on():
    labels = (torch.arange(600) < 12).long()
    reader = DistillReader(None, None, None, labels=True, limit=None, batch_size=None, seed=0, threads=1)
    assert labels[reader.read((points(), labels), None).train.rows].sum() >= 8
