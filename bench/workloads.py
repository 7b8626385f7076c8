"""What both sides of a comparison share: a reward that ties no group, a tool's reply, and the kernel's inputs."""

import random
from typing import Any

import torch
from torch import Tensor

NOISE = random.Random(0)
TOOL_TOKENS = 64


def noise(example: Any = None, episode: Any = None) -> float:
    return NOISE.random()


def tool_reply(sampled: list[int]) -> list[int]:
    """Ids that differ between episodes as a search's results would, at no cost to either side."""
    return random.Random(repr(sampled)).choices(range(100, 400), k=TOOL_TOKENS)


def logprob_inputs(tokens: int, hidden: int, vocabulary: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    states = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16).requires_grad_()
    weight = (0.02 * torch.randn(vocabulary, hidden, device=device, dtype=torch.bfloat16)).requires_grad_()
    return states, weight, torch.randint(vocabulary, (tokens,), device=device)
