"""From raw input, lissom equals the upstream library or refuses: settings, adapters and files of weights."""

import copy
import json

import numpy as np
import peft
import pytest
import sentence_transformers as st
import timm
import torch
import toys
import transformers as hf
from safetensors.torch import load_file, save_file
from test_families import odd_photos
from test_text import TEXTS, saved, sentence_model
from tokenizers import Tokenizer

import lissom
from lissom.api.distill_models import open_student, open_teacher
from lissom.api.load import Overrides
from lissom.data.texts import MAX_CHARACTERS
from lissom.models import parity
from lissom.models.convert import convert
from lissom.models.language import LanguageModel
from lissom.models.loading import Loader
from lissom.runtime.saving import write_model

pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@torch.no_grad()
def logits(model, tokenizer=None):
    tokenizer = tokenizer or toys.tokenizer()
    return torch.cat(
        [model(**tokenizer(text, truncation=True, return_tensors="pt")).logits for text in TEXTS]
    )


def batch_of(found, inputs=TEXTS):
    return found.preprocessing.collate([*map(found.preprocessing.prepare, inputs)])


@torch.no_grad()
def converted(model, **options):
    original = Loader(**options).load(model)
    return convert(original.anatomy)(**batch_of(original))


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_tokenizer_that_truncates_on_the_left_keeps_the_end(tmp_path):
    saved(model := toys.upstream("bert"), tmp_path)
    edit(tmp_path / "tokenizer_config.json", truncation_side="left", padding_side="left")
    tokenizer, text = hf.AutoTokenizer.from_pretrained(tmp_path), Loader().load(tmp_path).preprocessing
    close(converted(tmp_path), logits(model, tokenizer))
    expected = tokenizer(TEXTS[-1], truncation=True)["input_ids"]
    for item in (np.array(tokenizer(TEXTS[-1])["input_ids"]), "w1 " * (MAX_CHARACTERS // 3) + TEXTS[-1]):
        assert text.collate([text.prepare(item)])["input_ids"][0].tolist() == expected
    assert Tokenizer.from_str(text.tokenizer_file()).encode(TEXTS[-1]).ids == expected
    assert [piece.strip() for piece in text.pieces(TEXTS[-1])] == tokenizer.convert_ids_to_tokens(expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_language_models_tokenizer_chooses_the_end_that_is_cut(side):
    tokenizer = toys.byte_tokenizer()
    tokenizer.truncation_side = side
    text = (
        LanguageModel.find(toys.decoder("gpt2"), tokenizer=tokenizer).preprocessing().overridden(max_length=9)
    )
    assert tokenizer.backend_tokenizer.truncation is None
    expected = tokenizer(TEXTS[-1], truncation=True, max_length=9)["input_ids"]
    assert text.collate([text.prepare(TEXTS[-1])])["input_ids"][0].tolist() == expected


def test_a_tokenizer_that_does_more_than_its_file_says_is_refused():
    class Clipping(hf.BertTokenizer):
        def __call__(self, text, **options):
            return super().__call__(text.replace(",", ""), **options)

    splitting = toys.tokenizer()
    splitting.split_special_tokens = True
    for tokenizer in (Clipping(vocab=splitting.get_vocab()), splitting, hf.ByT5Tokenizer()):
        with pytest.raises(lissom.ModelError, match="`tokenizer`"):
            lissom.load(toys.upstream("bert"), tokenizer=tokenizer)


def test_ready_ids_lose_the_tokenizers_padding_not_the_configurations():
    model = toys.upstream("bert")
    model.config.pad_token_id = 2
    ids = toys.tokenizer()(TEXTS, padding=True, truncation=True, return_tensors="pt")["input_ids"]
    close(lissom.load(model, tokenizer=toys.tokenizer())(input_ids=ids), logits(model))


def test_a_prompt_name_that_the_model_lacks_is_refused(tmp_path):
    model = sentence_model(tmp_path)
    for source in (model, tmp_path / "body"):
        with pytest.raises(lissom.OptionError, match=r"no prompt named 'query'.*'query: '"):
            lissom.load(source, prompt="query")
    close(converted(model, prompt="query: "), model.encode(TEXTS, prompt="query: "))


@pytest.fixture
def embedder(tmp_path):
    sentence_model(tmp_path, dense=True).save(str(tmp_path / "model"), create_model_card=False)
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 7}}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"common": {"max_length": 7}}}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 7, "truncation_side": "left"}}),
        ("sentence_roberta_config.json", {"max_seq_length": 7}),
        ("config_sentence_transformers.json", {"truncate_dim": 4}),
    ],
)
def test_an_embedders_settings_are_followed(file, settings, embedder):
    (embedder / "sentence_bert_config.json").unlink()
    edit(embedder / file, **settings)
    reference = st.SentenceTransformer(str(embedder), device="cpu")
    for model in (embedder, reference, hf.AutoModel.from_pretrained(embedder)):
        close(converted(model), reference.encode(TEXTS))


def test_a_truncated_embedding_survives_saving(embedder, tmp_path):
    reference = st.SentenceTransformer(str(embedder), device="cpu", truncate_dim=4)
    original = Loader().load(reference)
    (out := tmp_path / "out").mkdir()
    write_model(out, original.with_module(convert(original.anatomy)))
    close(lissom.load(out, runtime="onnxruntime").predict(TEXTS), reference.encode(TEXTS))


def test_a_transformer_in_a_subfolder(embedder):
    expected, modules = converted(embedder), json.loads((embedder / "modules.json").read_text())
    (embedder / "0_Transformer").mkdir()
    for file in [file for file in embedder.iterdir() if file.is_file() and "transformers" not in file.name]:
        file.rename(embedder / "0_Transformer" / file.name)
    (embedder / "modules.json").write_text(json.dumps([modules[0] | {"path": "0_Transformer"}, *modules[1:]]))
    close(converted(embedder), expected)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 2}}, "num_hidden_layers"),
        ("sentence_bert_config.json", {"query_length": 5}, "query_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"truncation": False}}}, "truncation"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ("config.json", {"quantization_config": {"quant_method": "own"}}, "quantization_config"),
        ("config.json", {"num_hidden_layers": 3}, "layer.3"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "own code"),
    ],
)
def test_a_setting_that_is_not_understood_is_named(file, settings, named, embedder):
    edit(embedder / file, **settings)
    with pytest.raises(lissom.ModelError, match=named):
        lissom.load(embedder)


def test_relative_positions_that_transformers_would_drop_are_refused(embedder):
    table = {"encoder.layer.0.attention.self.distance_embedding.weight": torch.ones(127, 8)}
    save_file(load_file(file := embedder / "model.safetensors") | table, file)
    edit(embedder / "config.json", position_embedding_type="relative_key")
    with pytest.raises(lissom.ModelError, match="distance_embedding"):
        lissom.load(embedder)


def test_a_cross_encoder_is_not_taken_for_an_embedder(tmp_path):
    model = st.CrossEncoder(str(saved(toys.upstream("bert"), tmp_path / "body")), device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    for source in (model, tmp_path / "model"):
        pairs = [("w1 w2", "w3 w4 w5"), ("w6", "w7")]
        np.testing.assert_allclose(lissom.load(source).predict(pairs), model.predict(pairs), atol=1e-3)


@torch.no_grad()
def test_an_embedder_of_any_architecture_keeps_its_pooling(tmp_path):
    body = toys.shaken(hf.ElectraModel(hf.ElectraConfig(**toys._BERT, embedding_size=16)))
    modules = st.sentence_transformer.modules
    parts = [modules.Transformer(str(saved(body, tmp_path / "body"))), modules.Pooling(32, "cls")]
    reference = st.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    teachers = [open_teacher(model, Overrides(), "cpu") for model in (reference, tmp_path / "model")]
    for party in (*teachers, open_student(reference, None, "cpu")):
        close(party.module(**batch_of(party)), reference.encode(TEXTS))


def with_lora(model, config=None, **options):
    config = config or peft.LoraConfig(**{"r": 2, "target_modules": ["query", "value"]} | options)
    return toys.shaken_adapter(peft.get_peft_model(model, config))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="SEQ_CLS", use_dora=True),
        peft.LoraConfig(target_modules=["word_embeddings", "key"], modules_to_save=["classifier"]),
        peft.IA3Config(task_type="SEQ_CLS"),
    ],
)
def test_an_adapter_is_merged_from_an_object_or_a_folder(config, tmp_path):
    base = saved(toys.upstream("bert"), tmp_path / "base")
    model = with_lora(hf.AutoModelForSequenceClassification.from_pretrained(base), config)
    expected, before = logits(model), copy.deepcopy(model.state_dict())
    assert (expected - logits(toys.upstream("bert"))).abs().max() > 0.05
    close(converted(model), expected)
    teacher = open_teacher(model, Overrides(), "cpu")
    close(teacher.module(**batch_of(teacher)).detach(), expected)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with model.disable_adapter():
        close(converted(model), logits(toys.upstream("bert")))
    for place in (tmp_path / "adapter", base):
        model.save_pretrained(place)
        close(converted(place), expected)


def test_an_adapter_does_not_hide_a_gap_in_the_weights_beside_it(tmp_path):
    with_lora(
        hf.BertForSequenceClassification.from_pretrained(saved(toys.upstream("bert"), tmp_path))
    ).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in weights.items() if "pooler" not in name}, file)
    with pytest.raises(lissom.ModelError, match=r"lacks 'bert\.pooler"):
        lissom.load(tmp_path)


def test_an_adapter_brings_its_own_head_to_a_pretrained_encoder(tmp_path):
    base = saved(hf.BertForPreTraining(toys.upstream("bert").config), tmp_path / "base")
    model = with_lora(
        hf.BertForSequenceClassification.from_pretrained(base, num_labels=3), task_type="SEQ_CLS"
    )
    model.save_pretrained(tmp_path / "adapter")
    close(converted(tmp_path / "adapter"), logits(model))
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace("layer.3", "layer.7"): x for name, x in load_file(file).items()}, file)
    with pytest.raises(lissom.ModelError, match="does not fit"), pytest.warns(UserWarning, match="missing"):
        lissom.load(tmp_path / "adapter")


def test_an_adapter_that_was_added_to_the_model_itself(embedder, tmp_path):
    classifier = hf.BertForSequenceClassification.from_pretrained(
        saved(toys.upstream("bert"), tmp_path / "a")
    )
    pipeline = st.SentenceTransformer(str(embedder), device="cpu")
    for model, answers in ((classifier, logits), (pipeline, lambda model: model.encode(TEXTS))):
        model.add_adapter(peft.LoraConfig(r=2))
        expected = answers(toys.shaken_adapter(model))
        model.save_pretrained(str(out := tmp_path / type(model).__name__))
        close(converted(model), expected)
        close(converted(out), expected)
        close(answers(model), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_a_language_models_adapter_is_merged_without_changing_a_tied_layer(tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(toys.saved_decoder("llama", tmp_path / "base"))
    model = with_lora(base, target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "base", save_embedding_layers=False)
    expected = model(input_ids=(ids := torch.arange(20)[None])).logits
    for source in (model, tmp_path / "base"):
        LanguageModel.find(source).open(torch.float32, "cpu").model.save_pretrained(tmp_path / "out")
        close(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, expected)
    close(model(input_ids=ids).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize(("family", "layer"), [("timm-vit", "qkv"), ("vit", "q_proj")])
def test_an_image_models_adapter_is_merged(family, layer):
    inputs = toys.inputs_for(model := toys.upstream(family), 2)
    expected = (model := with_lora(model, target_modules=[layer]))(*inputs.values())
    close(convert(Loader().load(model).anatomy)(**inputs), getattr(expected, "logits", expected))


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    base = hf.BertForSequenceClassification.from_pretrained(saved(toys.upstream("bert"), tmp_path / "base"))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    model.save_pretrained(tmp_path / "adapter")
    for source in (model, tmp_path / "adapter"):
        with pytest.raises(lissom.ModelError, match=r"cannot be merged.*PROMPT_TUNING"):
            lissom.load(source)


def test_a_grey_timm_model_keeps_its_crop_and_interpolation():
    model = timm.create_model("deit_tiny_patch16_224", depth=1, in_chans=1).eval()
    config = timm.data.resolve_data_config(model=model) | {"mean": [0.4], "std": [0.3]}
    pixels = torch.stack([timm.data.create_transform(**config)(photo.convert("L")) for photo in odd_photos()])
    close(lissom.load(model, mean=[0.4], std=[0.3]).predict(odd_photos()), model(pixels).detach())


@pytest.mark.parametrize(
    "processor",
    [
        hf.EfficientNetImageProcessorPil(size=48, rescale_offset=True, include_top=True),
        hf.ConvNextImageProcessorPil(size={"shortest_edge": 48}),
        hf.MobileNetV2ImageProcessorPil(size={"shortest_edge": 56}, crop_size=48),
        hf.ViTImageProcessorPil(size=48, do_rescale=False),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_an_image_processor_is_followed_for_any_architecture(processor, tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = processor(odd_photos(), return_tensors="pt")["pixel_values"]
    found = batch_of(Loader().load(tmp_path), odd_photos())["pixel_values"]
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "processor",
    [
        hf.MobileViTImageProcessorPil(size={"shortest_edge": 56}, crop_size=48),
        hf.ViTImageProcessorPil(size=40, do_pad=True, pad_size={"height": 48, "width": 48}),
        hf.BitImageProcessorPil(do_resize=False, crop_size=48),
    ],
    ids=["flips channels", "pads", "only crops"],
)
def test_an_image_processor_that_does_more_is_refused(processor, tmp_path):
    toys.upstream("vit").save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with pytest.raises(lissom.ModelError, match=r"image processor .* does not understand"):
        lissom.load(tmp_path)


def prefixed(prefix, weights):
    return {prefix + name: x for name, x in weights.items()}


@pytest.mark.parametrize(
    ("checkpoint", "key", "noted"),
    [
        (lambda own, other: {"model": other, "model_ema": own, "epoch": 3}, None, True),
        (lambda own, other: {"model": own, "model_ema": other}, "model", False),
        (
            lambda own, _: {"model_state_dict": prefixed("module._orig_mod.", own), "optimizer": {}},
            None,
            False,
        ),
        (
            lambda own, _: {"state_dict": prefixed("model.", own) | {"loss.weight": torch.ones(5)}},
            None,
            False,
        ),
        (lambda own, other: {"state_dict": prefixed("model.", other) | prefixed("ema.", own)}, "ema", False),
    ],
)
def test_the_weights_in_a_training_checkpoint_are_found(checkpoint, key, noted, tmp_path):
    saved(model := toys.upstream("bert"), tmp_path / "base")
    own = model.state_dict()
    torch.save(checkpoint(own, {name: x + 1 for name, x in own.items()}), file := tmp_path / "last.ckpt")
    close(converted(file, arch=str(tmp_path / "base"), weights_key=key), logits(model))
    notes = Loader(arch=str(tmp_path / "base"), weights_key=key).load(file).notes
    assert len(notes) == noted and all("'model_ema' were taken" in note for note in notes)
    with pytest.raises(lissom.OptionError, match="`weights_key` is one of"):
        lissom.load(file, arch=str(tmp_path / "base"), weights_key="other")


@torch.no_grad()
def test_a_weights_file_of_any_timm_architecture(tmp_path):
    model = timm.create_model("resnet10t", num_classes=3, in_chans=1).eval()
    torch.save({"net": model.state_dict()}, tmp_path / "best.pt")
    found, pixels = Loader(arch="resnet10t").load(tmp_path / "best.pt"), torch.randn(1, 1, 32, 32)
    close(found.module(pixel_values=pixels), model(pixels))
    assert len(found.classes) == 3 and found.preprocessing.channels == 1


def test_a_gap_in_the_class_names_is_refused(tmp_path):
    edit(
        saved(toys.upstream("bert"), tmp_path) / "config.json",
        id2label=dict(zip("12345", "abcde", strict=True)),
    )
    with pytest.raises(lissom.ModelError, match="id2label"):
        lissom.load(tmp_path)


def test_tf32_is_off_during_the_parity_check_only():
    def switches():
        return torch.tensor([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]).float()

    torch.set_float32_matmul_precision("high")
    try:
        parity.check_parity(switches, lambda: torch.zeros(2))
        assert switches().all() and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_a_language_model_finds_room_on_a_mac(device, monkeypatch):
    monkeypatch.setattr("accelerate.utils.get_max_memory", lambda: {"mps": 2**30})
    assert lissom.models.language._room(device, None) == {device: 2**30}
    assert lissom.models.language._room(device, "1MB") == {device: 10**6}
