"""Our side of each comparison, through the entry points that a run uses."""

import json
import tempfile
from pathlib import Path
from statistics import fmean

import torch

import train
from chat import Chat
from data import Example
from episode import Episode, Game, Sample
from hardware import CACHE_TOKENS, MICRO_TOKENS, set_up_cpu
from logprobs import token_logprobs
from model import frozen_copy, load_model, model_folder
from rollout import Limits, Sampler

from .measure import WARM_UP_STEPS, Result, timed
from .workloads import logprob_inputs, tool_reply


def step(flags: list[str]) -> Result:
    """train.py with these flags: the mean of its steps after the first two, and the prompts that it drew."""
    with tempfile.TemporaryDirectory() as out:
        train.main(*train.parser.read([*flags, "--eval-size", "1", "--save-every", "0", "--out", out]))
        steps, episodes = (
            [json.loads(line) for line in (Path(out) / name).read_bytes().splitlines()]
            for name in ("metrics.jsonl", "rollouts.jsonl")
        )
    steps = steps[WARM_UP_STEPS:]
    return {
        "tokens": fmean(row["sampled_tokens"] for row in steps),
        "drawn": list({(row["step"], row["group"]): (row["id"], row["prompt"]) for row in episodes}.values()),
    } | {name: fmean(row[name] for row in steps) for name in steps[0] if name.startswith("seconds")}


def sample(
    model: str,
    prompts: list[list[int]],
    group: int,
    tokens: int,
    turns: int,
    temperature: float,
    device: str,
    repeats: int,
) -> Result:
    """`group` episodes for each prompt, of `turns` turns of exactly `tokens` tokens."""
    if device == "cpu":
        set_up_cpu()
    chat = Chat(model_folder(model))
    chat.ends = set()
    limits = Limits(tokens, 2**20, CACHE_TOKENS[device], MICRO_TOKENS[device])
    sampler = Sampler(frozen_copy(load_model(model, device, torch.bfloat16)), chat, limits, torch.Generator())

    def game(episode: Episode) -> Game:
        context = episode.prompt
        for _ in range(turns):
            turn = yield Sample(context)
            context = context + turn.ids + tool_reply(turn.ids)

    def work() -> None:
        groups = [[Episode(Example("", []), prompt=prompt) for _ in range(group)] for prompt in prompts]
        sampler.play(groups, game, temperature)

    return {"seconds": timed(work, repeats), "tokens": len(prompts) * group * tokens * turns}


def logprobs(tokens: int, hidden: int, vocabulary: int, device: str) -> Result:
    states, weight, targets = logprob_inputs(tokens, hidden, vocabulary, device)
    return {"seconds": timed(lambda: token_logprobs(states, weight, targets)[0].sum().backward(), 3), "tokens": tokens}
