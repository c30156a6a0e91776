"""The anatomy of a causal language model, which stays an upstream model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.models.anatomy import Sublayer, matrix_of

# By `model_type`.
TITLES = {
    "gpt2": "GPT-2",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "granitemoe": "Granite MoE",
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2-MoE",
    "qwen3_moe": "Qwen3-MoE",
    "olmoe": "OLMoE",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "DeepSeek-V3",
}


def is_decoder(model_type: object, class_name: str) -> bool:
    return model_type in TITLES and class_name.endswith(("ForCausalLM", "LMHeadModel"))


def _first(owner: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(owner, name, None)) is not None), None)


@dataclass(frozen=True)
class Mixture:
    """`experts` is called with tokens (T, D), and the indices and weights (T, k) that `router` chose.

    Every tensor of both has a row for each expert.
    """

    router: Any
    experts: Any

    @property
    def count(self) -> int:
        return len(self.router.weight)

    @property
    def chosen(self) -> int:
        return self.router.top_k

    @property
    def groups(self) -> int:
        """Some routers first choose among equal runs of experts."""
        return getattr(self.router, "num_group", 1)

    @property
    def fewest(self) -> int:
        """The fewest experts that the router can choose among. It scores a group by its best two."""
        if not hasattr(self.router, "num_group"):
            return self.chosen
        return self.groups * max(2, -(-self.chosen // self.router.topk_group))

    def activations(self, expert: int, tokens: Tensor) -> Tensor:
        """(T, D) -> (T, neurons), which `down` reads."""
        weight, bias = self.experts.gate_up_proj[expert], getattr(self.experts, "gate_up_proj_bias", None)
        product = tokens @ (weight if self.experts.is_transposed else weight.T)
        return self.experts._apply_gate(product if bias is None else product + bias[expert])

    def down(self, expert: int) -> Tensor:
        """A view (D, neurons) of one expert's last weight."""
        weight = self.experts.down_proj[expert]
        return weight.T if self.experts.is_transposed else weight


@dataclass(frozen=True)
class Layer:
    """It has a dense `mlp` or a `mixture`."""

    module: nn.Module
    attention: Sublayer
    mlp: Sublayer | None
    mixture: Mixture | None
    second_norm: nn.Module  # it reads the stream after the attention
    window: int | None  # how many tokens a query sees, if not all before it


def layer_of(block: nn.Module, index: int, config: Any) -> Layer:
    own, feed = _first(block, "self_attn", "attn"), _first(block, "block_sparse_moe", "mlp")
    down = _first(own, "o_proj", "c_proj")
    up = (
        (own.q_proj, own.k_proj, own.v_proj)
        if hasattr(own, "k_proj")
        else (_first(own, "c_attn", "q_proj", "q_a_proj"),)
    )
    width = matrix_of(down).shape[1] // config.num_attention_heads
    attention = Sublayer(_first(block, "input_layernorm", "ln_1"), up, down, width)
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) if not kinds or "sliding" in kinds[index] else None
    norm = _first(block, "post_attention_layernorm", "ln_2")
    if hasattr(feed, "experts"):
        return Layer(
            block, attention, None, Mixture(_first(feed, "router", "gate"), feed.experts), norm, window
        )
    gates = (feed.c_fc,) if hasattr(feed, "c_fc") else (feed.gate_proj, feed.up_proj)
    mlp = Sublayer(norm, gates, _first(feed, "down_proj", "c_proj"))
    return Layer(block, attention, mlp, None, norm, window)


class Call(NamedTuple):
    """A block's masks and positions for one batch."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, block: nn.Module, tokens: Tensor) -> Tensor:
        return block(tokens, *self.arguments, **self.keywords)


class _Recorder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def forward(self, tokens: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        self.tokens = tokens
        self.calls.append(Call(arguments, keywords))
        return tokens


@dataclass(frozen=True)
class Decoder:
    model: Any

    @property
    def blocks(self) -> nn.ModuleList:
        return _first(self.model.base_model, "layers", "h")

    @property
    def layers(self) -> list[Layer]:
        return [layer_of(block, index, self.model.config) for index, block in enumerate(self.blocks)]

    @property
    def mixtures(self) -> dict[int, Mixture]:
        return {index: layer.mixture for index, layer in enumerate(self.layers) if layer.mixture}

    def hidden(self, batch: Batch) -> Tensor:
        """What the head reads, (B, L, D). Padding must come last, so that it needs no mask."""
        return self.model.base_model(input_ids=batch["input_ids"], use_cache=False)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., D) -> (..., V)."""
        return self.model.get_output_embeddings()(hidden / getattr(self.model.config, "logits_scaling", 1))

    @property
    def final_norm(self) -> nn.Module:
        return _first(self.model.base_model, "norm", "ln_f")

    @property
    def residual_scale(self) -> float:
        """What each sublayer's output is multiplied by, as it joins the stream."""
        return getattr(self.model.config, "residual_multiplier", 1.0)

    def calls(self, batch: Batch) -> tuple[Tensor, list[Call]]:
        """The tokens (B, L, D) that enter the first block, and what else each block is called with."""
        blocks, recorder = self.blocks, _Recorder()
        real = list(blocks)
        try:
            for index in range(len(blocks)):
                blocks[index] = recorder
            self.hidden(batch)
        finally:
            for index, block in enumerate(real):
                blocks[index] = block
        return recorder.tokens, recorder.calls
