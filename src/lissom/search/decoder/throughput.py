"""How fast a language model reads a prompt and generates, and what it writes."""

import time

import numpy as np
import torch

from lissom.data.pool import Pool
from lissom.models.families.decoder import Decoder
from lissom.models.language import continued
from lissom.results import Throughput

PROMPT_TOKENS, GENERATED_TOKENS = 64, 16
_TURNS = 3
_SAMPLES, _SAMPLE_PROMPT, _SAMPLE_TOKENS = 3, 24, 40


def measure_throughput(decoder: Decoder, pool: Pool, batch_size: int) -> Throughput:
    room = decoder.model.config.max_position_embeddings
    length, count = min(PROMPT_TOKENS, room // 2), min(GENERATED_TOKENS, room // 2 - 1)
    ids = torch.from_numpy(np.resize(np.concatenate(pool.inputs), (batch_size, length))).long()

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        continued(decoder, ids, tokens, exactly=True)
        return time.perf_counter() - start

    seconds(2)
    # The first new token comes with the prompt.
    prompt, both = np.median([(seconds(1), seconds(1 + count)) for _ in range(_TURNS)], axis=0).tolist()
    weights = sum(tensor.nbytes for tensor in decoder.model.parameters())
    return Throughput(ids.numel() / prompt, batch_size * count / max(both - prompt, 1e-6), both, weights)


def sample_prompts(pool: Pool) -> list[list[int]]:
    return [ids[: min(_SAMPLE_PROMPT, -(-len(ids) // 2))].tolist() for ids in pool.inputs[:_SAMPLES]]


def continuations(decoder: Decoder, prompts: list[list[int]]) -> list[list[int]]:
    room = decoder.model.config.max_position_embeddings
    return [
        continued(decoder, torch.tensor([ids]), min(_SAMPLE_TOKENS, room - len(ids)))[0].tolist()
        for ids in prompts
    ]
