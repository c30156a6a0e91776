import math

import numpy as np
import pytest
import torch
import toys
from torch.nn import functional

from lissom.analysis.importance import measure_usage
from lissom.families.anatomy import of_encoder
from lissom.families.convert import anatomy_of, convert
from lissom.families.original import Logits
from lissom.nn import Int8Linear, tokens
from lissom.quality import Signals
from lissom.slimming import cost, precision, width
from lissom.slimming.resolution import lower_resolution
from lissom.slimming.tokens import Schedule, reduce_tokens, skip_unused


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def probe_of(model, inputs):
    signals, generator = Signals(model(**inputs).detach()), torch.manual_seed(0)
    return signals, lambda batch: signals.probe(model(**batch), generator)


def mask(sublayer, units):
    keep = torch.zeros(sublayer.units).index_fill(0, torch.tensor(units, dtype=torch.long), 1)
    return sublayer.down.register_forward_pre_hook(lambda _, x: x[0] * keep.repeat_interleave(sublayer.unit_width))


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_cutting_equals_masking_the_upstream_model(family):
    model = toys.upstream(family)
    anatomy, inputs = anatomy_of(model), toys.inputs_for(model, 3)
    keep = {"blocks.0.attention": [1], "blocks.1.mlp": [0, 5, 9, 30], "blocks.2.attention": [], "blocks.3.mlp": []}
    cut = width.cut(convert(anatomy), keep)
    for name, units in keep.items():
        mask(anatomy.sublayers[name], units)
    close(cut(**inputs), Logits(model)(**inputs))
    assert cut.kept == keep


def test_kept_indices_stay_the_originals_after_a_second_cut():
    once = width.cut(toys.encoder(), {"blocks.1.mlp": [3, 8, 20, 41]})
    assert width.cut(once, {"blocks.1.mlp": [1, 3]}).kept == {"blocks.1.mlp": [8, 41]}


def test_refit_is_the_least_squares_solution():
    torch.manual_seed(0)
    x = torch.randn(20000, 6) @ torch.randn(6, 6) + 1
    weight, bias, channels = torch.randn(4, 6), torch.randn(4), torch.tensor([0, 2, 5])
    rows = functional.pad(x, (0, 1), value=1.0)
    fitted, offset = width.refit(weight, bias, rows.T @ rows, channels)
    solution = torch.linalg.lstsq(rows[:, [0, 2, 5, 6]], x @ weight.T + bias).solution
    torch.testing.assert_close(torch.cat([fitted.T, offset[None]]), solution, atol=2e-3, rtol=0)


def test_a_copied_neuron_is_ranked_last_and_costs_nothing():
    model = toys.encoder()
    up = model.blocks[1].mlp.up
    up.weight.data[7], up.bias.data[7] = up.weight.data[3], up.bias.data[3]
    inputs = toys.inputs_for(model, 64)
    usage = measure_usage(of_encoder(model), probe_of(model, inputs)[1], [inputs])
    order = width.rank(usage["blocks.1.mlp"]).order
    assert order[-1] in (3, 7)
    cut = width.cut(model, {"blocks.1.mlp": order[:-1]}, usage)
    torch.testing.assert_close(cut(**inputs), model(**inputs), atol=5e-3, rtol=0)


def test_fisher_scores_predict_the_divergence_of_weakening_a_head():
    model = toys.encoder()
    inputs = toys.inputs_for(model, 64)
    signals, probe = probe_of(model, inputs)
    scores = measure_usage(of_encoder(model), probe, [inputs] * 20)["blocks.1.attention"].fisher
    before = model(**inputs).double()
    for head, score in enumerate(scores):
        weaker = model.clone()
        weaker.blocks[1].attention.down.weight.data[:, 8 * head : 8 * head + 8] *= 0.98
        divergence = signals.divergence(weaker(**inputs).double(), before).item()
        assert float(score) == pytest.approx(divergence / 0.02**2, rel=0.25)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_skipping_unused_work_changes_no_output(family):
    model = toys.encoder(family)
    inputs, lean = toys.inputs_for(model, 3), skip_unused(model)
    close(lean(**inputs), model(**inputs))
    if model.spec.readout:
        assert lean.spec.flow[-1][1] == model.spec.stem.prefix


def test_lower_resolution_equals_upstream_on_shrunken_patches():
    model = toys.upstream("timm-vit")
    pixels = toys.inputs_for(model, 2)["pixel_values"]
    lowered = lower_resolution(convert(anatomy_of(model)), (4, 4))
    patches = pixels.unfold(2, 12, 12).unfold(3, 12, 12).flatten(1, 3)
    shrunken = functional.interpolate(patches, 8, mode="bicubic", antialias=True)
    image = shrunken.view(2, 3, 4, 4, 8, 8).transpose(3, 4).reshape(2, 3, 32, 32)
    grid = model.pos_embed[:, 1:].mT.unflatten(2, (6, 6))
    positions = torch.cat([model.pos_embed[:, :1], functional.interpolate(grid, 4, mode="bicubic").flatten(2).mT], 1)
    model.pos_embed, model.patch_embed.img_size = torch.nn.Parameter(positions), (32, 32)
    close(lowered(pixels), model(image))


def test_dropping_tokens_equals_masking_them_upstream():
    model = toys.upstream("timm-vit")
    pixels = toys.inputs_for(model, 3)["pixel_values"]
    dropping = reduce_tokens(convert(anatomy_of(model)), [36, 20, 20, 20], merge=False)

    x = model.blocks[0](model._pos_embed(model.patch_embed(pixels)))
    block = model.blocks[1]
    query, key, value = block.attn.qkv(block.norm1(x)).view(3, 37, 3, 4, 8).permute(2, 0, 3, 1, 4)
    read = ((query @ key.mT / math.sqrt(8)).softmax(-1)[:, :, 0] * value.norm(dim=-1)).sum(1)
    visible = read >= read[:, 1:].topk(20).values[:, -1:]
    visible[:, 0] = True
    x = block(x)
    for block in model.blocks[2:]:
        x = block(x, attn_mask=torch.where(visible, 0, -math.inf)[:, None, None])
    close(dropping(pixels), model.forward_head(model.norm(x)))


def test_a_merged_token_is_the_mean_of_its_patches():
    torch.manual_seed(0)
    x, scores, sizes = torch.randn(2, 9, 4), torch.rand(2, 9), torch.randint(1, 4, (2, 9, 1)).float()
    selection = tokens.select(x, scores, prefix=1, count=3, merging=True)
    merged, totals = tokens.reduce(x, sizes, selection)
    for row in range(2):
        best = (scores[row, 1:].argsort(descending=True)[:3] + 1).tolist()
        assert selection.kept[row].tolist() == [0, *best]
        homes = [max(best, key=lambda kept, i=i: functional.cosine_similarity(x[row, i], x[row, kept], 0)) for i in range(9)]
        for place, kept in enumerate(best, 1):
            members = [i for i in range(1, 9) if homes[i] == kept]
            close(totals[row, place], sizes[row, members].sum(0))
            close(merged[row, place], (x[row, members] * sizes[row, members]).sum(0) / totals[row, place])
    close(merged[:, 0], x[:, 0])


def test_a_token_of_size_three_is_attended_like_three_copies():
    block = toys.encoder().blocks[0]
    x = torch.randn(1, 4, 32)
    sized, _ = block(x, torch.tensor([1.0, 3, 1, 2]).view(1, 4, 1))
    copied, _ = block(x[:, [0, 1, 2, 3, 1, 1, 3]], None)
    close(sized, copied[:, :4])


@pytest.mark.parametrize("stride", [1, 2])
def test_schedules_only_fall(stride):
    counts = Schedule(2.0, stride=stride).counts(196, 12)
    assert counts[0] == 196 and counts == sorted(counts, reverse=True) and 20 < counts[-1] < 35
    assert Schedule().counts(196, 12) == [196] * 12


def test_int8_layer_is_integer_arithmetic_that_cannot_saturate():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(16, 8), torch.randn(100, 16) * torch.linspace(1, 6, 16)
    layer = Int8Linear.from_float(linear, x.amin(0), x.amax(0), x.mean(0), smoothing=0.5)
    zero = int(layer.input_zero)
    codes = np.rint((x * layer.input_scale).numpy()).astype(int) + zero
    assert codes.min() >= 0 and codes.max() <= 255 and 2 * 255 * int(layer.weight.abs().max()) < 2**15
    expected = torch.tensor((codes - zero) @ layer.weight.numpy()) * layer.weight_step + layer.bias
    close(layer(x), expected)
    assert (layer(x) - linear(x)).norm() < 0.02 * linear(x).norm()


def test_int8_leaves_a_sensitive_layer_in_float():
    model = toys.encoder()
    mlp = model.blocks[1].mlp
    # One huge neuron that nothing reads takes up the whole range of its layer's input.
    mlp.up.bias.data[0], mlp.down.weight.data[:, 0] = 3000, 0
    inputs, others = toys.inputs_for(model, 64), toys.inputs_for(model, 16, seed=1)
    quantised = precision.quantise(model, probe_of(model, inputs)[1], [inputs], [others])
    assert "blocks.1.mlp.down" not in quantised.spec.int8 and len(quantised.spec.int8) >= 14
    assert (quantised(**others) - model(**others)).norm() < 0.1 * model(**others).norm()


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_the_size_that_steers_the_search_is_the_true_count(family):
    model = width.cut(lower_resolution(toys.encoder(family), (3, 4)), {"blocks.1.mlp": [1, 2], "blocks.2.attention": [0]})
    count = sum(parameter.numel() for parameter in model.parameters())
    assert cost.parameters(model.spec)(cost.units_of(model.spec)) == count == model.parameter_count
