"""What both sides of a comparison share: what to sample, a reward that ties no group, and the kernel's inputs."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NOISE = random.Random(0)
TOOL_TOKENS = 64


@dataclass
class Sampling:
    """`group` episodes for each prompt, of `turns` turns of exactly `tokens` tokens, with a tool's reply between."""

    model: str
    prompts: list[list[int]]
    group: int
    tokens: int
    turns: int = 1
    temperature: float = 1.0
    device: str = "cpu"
    repeats: int = 1

    @property
    def total_tokens(self) -> int:
        return len(self.prompts) * self.group * self.tokens * self.turns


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
