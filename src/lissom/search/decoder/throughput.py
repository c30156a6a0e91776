"""How fast a language model reads a prompt and generates, and what it writes."""

from collections.abc import Sequence

import numpy as np
import torch

from lissom.data.batch import unpadded
from lissom.data.pool import Pool
from lissom.models.families.decoder import Decoder
from lissom.models.language import continued
from lissom.results import Throughput
from lissom.runtime.backends import Runner
from lissom.runtime.timing import time_in_turns

PROMPT_TOKENS, GENERATED_TOKENS = 64, 16
_TURNS = 3
_SAMPLES, _SAMPLE_PROMPT, _SAMPLE_TOKENS = 3, 24, 40


def weight_bytes(decoder: Decoder) -> int:
    return sum(tensor.nbytes for tensor in decoder.model.parameters())


def measure_throughput(decoders: Sequence[Decoder], pool: Pool, batch_size: int) -> list[Throughput]:
    """Of each, timed in turns."""
    room = decoders[0].model.config.max_position_embeddings
    length, count = min(PROMPT_TOKENS, room // 2), min(GENERATED_TOKENS, room // 2 - 1)
    batch = unpadded(np.resize(np.concatenate(pool.inputs), (batch_size, length)))

    def generating(decoder: Decoder, tokens: int) -> Runner:
        return lambda batch: continued(decoder, batch["input_ids"], tokens, exactly=True)

    # The first new token comes with the prompt.
    runners = [generating(decoder, tokens) for decoder in decoders for tokens in (1, 1 + count)]
    times = time_in_turns(dict(enumerate(runners)), [batch], _TURNS).values()
    seconds = (np.median([*times], axis=1) * batch_size / 1000).reshape(-1, 2).tolist()
    return [
        Throughput(
            batch_size * length / prompt,
            batch_size * count / max(both - prompt, 1e-6),
            both,
            weight_bytes(decoder),
        )
        for decoder, (prompt, both) in zip(decoders, seconds, strict=True)
    ]


def sample_prompts(pool: Pool) -> list[list[int]]:
    return [ids[: min(_SAMPLE_PROMPT, -(-len(ids) // 2))].tolist() for ids in pool.inputs[:_SAMPLES]]


def continuations(decoder: Decoder, prompts: list[list[int]]) -> list[list[int]]:
    room = decoder.model.config.max_position_embeddings
    return [
        continued(decoder, torch.tensor([ids]), min(_SAMPLE_TOKENS, room - len(ids)))[0].tolist()
        for ids in prompts
    ]
