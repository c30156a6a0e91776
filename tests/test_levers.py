import math

import numpy as np
import pytest
import torch
import toys
from torch.nn import functional

from lissom.compress import pruning, quantization
from lissom.compress.resolution import coarser_grids, lower_resolution, patch_for
from lissom.compress.shape import Shape, describe
from lissom.compress.token_reduction import Schedule, reduce_tokens, skip_unused, with_counts, with_layers
from lissom.metrics.classification import Classifier
from lissom.models.anatomy import of_encoder
from lissom.models.convert import anatomy_of, convert
from lissom.models.importance import measure_usage
from lissom.nn import Int8Linear, tokens
from lissom.nn.block import Layout
from lissom.search.levers import ALL
from lissom.search.shapes import latency
from lissom.search.shapes.sensitivity import Curve, Sensitivity
from lissom.search.shapes.space import LeverModel, LeverWeights, SearchSpace


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def fisher_of(model, inputs):
    metric, generator = Classifier(model(**inputs).detach(), "abcde"), torch.manual_seed(0)
    return metric, lambda batch: metric.fisher_sample(model(**batch), generator)


def mask(sublayer, units):
    keep = torch.zeros(sublayer.units).index_fill(0, torch.tensor(units, dtype=torch.long), 1)
    return sublayer.down.register_forward_pre_hook(
        lambda _, x: x[0] * keep.repeat_interleave(sublayer.unit_width)
    )


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_cutting_equals_masking_the_upstream_model(family):
    model = toys.upstream(family)
    anatomy, inputs = anatomy_of(model), toys.inputs_for(model, 3)
    keep = {
        "blocks.0.attention": [1],
        "blocks.1.mlp": [0, 5, 9, 30],
        "blocks.2.attention": [],
        "blocks.3.mlp": [],
    }
    cut = pruning.cut(convert(anatomy), keep)
    for name, units in keep.items():
        mask(anatomy.sublayers[name], units)
    close(cut(**inputs), anatomy_of(model).module(**inputs))
    assert cut.kept == keep


def test_kept_indices_stay_the_originals_after_a_second_cut():
    once = pruning.cut(toys.encoder(), {"blocks.1.mlp": [3, 8, 20, 41]})
    assert pruning.cut(once, {"blocks.1.mlp": [1, 3]}).kept == {"blocks.1.mlp": [8, 41]}


def test_refit_is_the_least_squares_solution():
    torch.manual_seed(0)
    x = torch.randn(20000, 6) @ torch.randn(6, 6) + 1
    weight, bias, channels = torch.randn(4, 6), torch.randn(4), torch.tensor([0, 2, 5])
    rows = functional.pad(x, (0, 1), value=1.0)
    fitted, offset = pruning.refit(weight, bias, rows.T @ rows, channels)
    solution = torch.linalg.lstsq(rows[:, [0, 2, 5, 6]], x @ weight.T + bias).solution
    torch.testing.assert_close(torch.cat([fitted.T, offset[None]]), solution, atol=2e-3, rtol=0)


def test_a_copied_neuron_is_ranked_last_and_costs_nothing():
    model = toys.encoder()
    up = model.blocks[1].mlp.up
    up.weight.data[7], up.bias.data[7] = up.weight.data[3], up.bias.data[3]
    inputs = toys.inputs_for(model, 64)
    usage = measure_usage(of_encoder(model).sublayers, fisher_of(model, inputs)[1], [inputs])
    order = pruning.rank(usage["blocks.1.mlp"]).order
    assert order[-1] in (3, 7)
    cut = pruning.cut(model, {"blocks.1.mlp": order[:-1]}, usage)
    torch.testing.assert_close(cut(**inputs), model(**inputs), atol=5e-3, rtol=0)


def test_fisher_scores_predict_the_divergence_of_weakening_a_head():
    model = toys.encoder()
    inputs = toys.inputs_for(model, 64)
    metric, fisher_sample = fisher_of(model, inputs)
    scores = measure_usage(of_encoder(model).sublayers, fisher_sample, [inputs] * 20)[
        "blocks.1.attention"
    ].fisher
    before = model(**inputs).double()
    for head, score in enumerate(scores):
        weaker = model.clone()
        weaker.blocks[1].attention.down.weight.data[:, 8 * head : 8 * head + 8] *= 0.98
        divergence = metric.divergence(weaker(**inputs).double(), before).item()
        assert float(score) == pytest.approx(divergence / 0.02**2, rel=0.25)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_skipping_unused_work_changes_no_output(family):
    model = toys.encoder(family)
    inputs, lean = toys.inputs_for(model, 3), skip_unused(model)
    close(lean(**inputs), model(**inputs))
    if model.spec.head.reads_only_class:
        assert lean.spec.flow[-1][1] == model.spec.stem.prefix


def test_lower_resolution_equals_upstream_on_shrunken_patches():
    model = toys.upstream("timm-vit")
    pixels = toys.inputs_for(model, 2)["pixel_values"]
    lowered = lower_resolution(convert(anatomy_of(model)), (4, 4))
    patches = pixels.unfold(2, 12, 12).unfold(3, 12, 12).flatten(1, 3)
    shrunken = functional.interpolate(patches, 8, mode="bicubic", antialias=True)
    image = shrunken.view(2, 3, 4, 4, 8, 8).transpose(3, 4).reshape(2, 3, 32, 32)
    grid = model.pos_embed[:, 1:].mT.unflatten(2, (6, 6))
    positions = torch.cat(
        [model.pos_embed[:, :1], functional.interpolate(grid, 4, mode="bicubic").flatten(2).mT], 1
    )
    model.pos_embed, model.patch_embed.img_size = torch.nn.Parameter(positions), (32, 32)
    close(lowered(pixels), model(image))


def test_a_crop_with_central_positions_equals_upstream_on_the_middle_tokens():
    model = toys.upstream("timm-vit")
    pixels, whole = toys.inputs_for(model, 2)["pixel_values"], convert(anatomy_of(model))
    lowered = lower_resolution(whole, (4, 4), patch_for(whole.spec.stem, (4, 4), 0.5), central=True)
    middle = 1 + torch.arange(36).view(6, 6)[1:5, 1:5].flatten()
    x = model._pos_embed(model.patch_embed(pixels))[:, [0, *middle]]
    close(lowered(pixels), model.forward_head(model.norm(model.blocks(x))))
    assert describe(lowered.spec, whole.spec) == "4x4 of 6x6 patches from the middle 32x32 pixels"
    assert Shape.of(lowered.spec).applied_to(whole.spec) == lowered.spec


def test_dropping_tokens_equals_masking_them_upstream():
    model = toys.upstream("timm-vit")
    pixels = toys.inputs_for(model, 3)["pixel_values"]
    dropping = with_layers(
        whole := convert(anatomy_of(model)), with_counts(whole.spec, [36, 20, 20, 20], merge=False)
    )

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
        homes = [
            max(best, key=lambda kept, i=i: functional.cosine_similarity(x[row, i], x[row, kept], 0))
            for i in range(9)
        ]
        for place, kept in enumerate(best, 1):
            members = [i for i in range(1, 9) if homes[i] == kept]
            close(totals[row, place], sizes[row, members].sum(0))
            close(merged[row, place], (x[row, members] * sizes[row, members]).sum(0) / totals[row, place])
    close(merged[:, 0], x[:, 0])


def test_a_token_of_size_three_is_attended_like_three_copies():
    block = toys.encoder().blocks[0]
    x = torch.randn(1, 4, 32)
    sized, _ = block(x, Layout(torch.tensor([1.0, 3, 1, 2]).view(1, 4, 1)))
    copied, _ = block(x[:, [0, 1, 2, 3, 1, 1, 3]], Layout())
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
    quantised = quantization.quantise(model, fisher_of(model, inputs)[1], [inputs], [others])
    assert "blocks.1.mlp.down" not in quantised.spec.int8 and len(quantised.spec.int8) >= 14
    assert (quantised(**others) - model(**others)).norm() < 0.1 * model(**others).norm()


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_the_size_that_steers_the_search_is_the_true_count(family):
    original = toys.encoder(family)
    lowered = lower_resolution(original, coarser_grids(original.spec.stem)[-1])
    model = pruning.cut(lowered, {"blocks.1.mlp": [1, 2], "blocks.2.attention": [0]})
    # Position biases shrink too, which is not counted on.
    tables = {name: x for name, x in original.named_parameters() if "position_bias" in name}
    count = sum(x.numel() for x in (dict(model.named_parameters()) | tables).values())
    assert latency.SizeModel(original)(model.spec)(latency.units_of(model.spec)) == count


def test_no_grid_merge_is_taken_to_be_milder_than_one_that_was_measured():
    model = toys.encoder()
    spec, units = model.spec, [np.zeros(count + 1) for count in latency.units_of(model.spec)]
    harms = Sensitivity(1, Curve([1.0], [0.1]), {("grid", 1): Curve([1.0, 3.5], [0.16, 0.2])}, units)
    known = LeverModel(spec, harms, latency.LatencyModel(np.ones(6)), latency.SizeModel(model), False, ALL)
    space = SearchSpace(known, Shape.of(spec), LeverWeights())
    options = map(space.config, range(0, len(space.ms), 50))
    pooling = [one.by_lever[1] for one in options if any(layer.pooled for layer in one.shape.layers)]
    assert min(pooling) >= 0.16


def test_a_grid_merge_starts_as_an_average_of_four():
    model = toys.encoder()
    pooled, pixels = reduce_tokens(model, Schedule(3, "grid")), toys.inputs_for(model, 2)["pixel_values"]
    x, layout = model.stem(pixels)
    for index, block in enumerate(model.blocks):
        if index == 2:
            grid = x[:, 1:].mT.unflatten(2, (6, 6))
            copies = functional.interpolate(functional.avg_pool2d(grid, 2), scale_factor=2)
            x = torch.cat([x[:, :1], copies.flatten(2).mT], 1)
        x, _ = block(x, layout)
    assert pooled.spec.flow[2] == (10, 10)
    close(pooled(pixels), model.head(model.readout(x, layout)))


@pytest.mark.parametrize("method", ["merge", "grid"])
def test_patch_features_come_back_where_their_patches_were(method):
    model = convert(anatomy_of(toys.upstream("dinov2")).giving_tokens())
    model.stem.positions.data.zero_()
    # Two kinds of patch and no positions: any merge joins equals, and so must change nothing.
    kinds = torch.tensor([[0, 1, 1], [1, 0, 1], [0, 0, 1]]).repeat_interleave(2, 0).repeat_interleave(2, 1)
    pixels = torch.randn(2, 3, 8, 8)[kinds].permute(2, 0, 3, 1, 4).reshape(1, 3, 48, 48)
    reduced = reduce_tokens(model, Schedule(3, "grid"))
    if method == "merge":
        reduced = with_layers(model, with_counts(model.spec, [36, 24, 24, 24], merge=True))
    assert reduced.spec.flow[-1][1] < 26
    close(reduced(pixels), model(pixels))
    assert lower_resolution(reduced, (4, 4))(pixels).shape == (1, 36, 32)


def test_a_smaller_swin_equals_upstream_with_smaller_windows():
    model, pixels = toys.upstream("timm-swin"), torch.randn(2, 3, 48, 48)
    lowered = lower_resolution(convert(anatomy_of(model)), (12, 12))
    weights = {
        name: x.view(7, 7, -1)[1:6, 1:6].flatten(0, 1) if "bias_table" in name else x
        for name, x in model.state_dict().items()
    }
    weights["patch_embed.proj.weight"] = lowered.stem.projection.weight.view(16, 3, 4, 4)
    smaller = type(model)(
        48, 4, num_classes=5, embed_dim=16, depths=(2, 2), num_heads=(2, 4), window_size=3
    ).eval()
    smaller.load_state_dict(weights)
    close(lowered(pixels), smaller(pixels))


def test_dropping_words_equals_masking_them_upstream():
    model = toys.upstream("bert")
    model.set_attn_implementation("eager")
    whole, inputs = convert(anatomy_of(model)), toys.inputs_for(model, 3)
    dropping = with_layers(whole, with_counts(whole.spec, [100, 50, 50, 50], merge=False))
    for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
        seen = model.bert(
            inputs["input_ids"][row, None, :length], output_hidden_states=True, output_attentions=True
        )
        layers = model.bert.encoder.layer
        sizes = layers[1].attention.self.value(seen.hidden_states[1][0]).view(length, 4, 8).norm(dim=-1).T
        read = (seen.attentions[1][0, :, 0] * sizes).sum(0)
        x = seen.hidden_states[2][:, [0, *(read[1:].topk(math.ceil((length - 1) / 2)).indices + 1).tolist()]]
        for layer in layers[2:]:
            x = layer(x)
        close(dropping(**inputs)[row], model.classifier(model.bert.pooler(x))[0])


def test_the_harm_of_int8_equals_a_direct_computation():
    torch.manual_seed(0)
    layer, x, gradient = torch.nn.Linear(48, 32), torch.randn(3, 20, 48) + 1, torch.randn(3, 20, 32)
    # A narrow range, so that some inputs are clipped too.
    options = [quantization.Range.of(x[:1]).quantise(layer, smoothing) for smoothing in (0, 0.5)]
    with torch.no_grad():
        for option, change in zip(options, quantization._changes(layer, options, x, gradient), strict=True):
            direct = ((option(x) - layer(x)) * gradient).sum(-1)
            assert (change - direct).norm() < 0.02 * direct.norm()
