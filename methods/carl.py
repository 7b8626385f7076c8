"""CARL (arXiv:2605.27788): credit per segment, from a critic that knows the model's competence.

An episode alternates invoke (reasoning and a Python block) and assimilate (a <context> block, which then replaces
the tool's raw output), and ends with commit (the boxed answer). A value head on the policy is read before each
segment, and a segment's advantage is how much it changed that value. The critic is warmed up before any RL.
"""

import json
import random
import sys
from dataclasses import replace
from statistics import fmean

import torch

import rewards
from advantages import segment_advantages, split_segments
from calibration import auc, calibration_bins, expected_calibration_error, explained_variance
from chat import Messages
from data import Example
from data.builtin import questions as builtin
from episode import Episode, Game, Group, Mode, Sample, Turn, UseTool
from rollout import Sampler
from run import Method, Metrics, Run, Task
from settings import Settings

from .common import episodes_of, grade_answer, needs_answer, turns_of, with_system

INSTRUCTIONS = (
    "You can run a ```python block, in which print(search(query)) searches. "
    "Then note what matters of its output in <context></context>. End with \\boxed{...}."
)
MODE_SENTENCES = {"free": "", "no_tool": " Do not use any tool.", "forced_tool": " You must use a tool first."}
GATES = {"auc": 0.70, "explained_variance": 0.45, "sign_accuracy": 0.60}  # the authors', for the warmed-up critic


# The task


def prompt(episode: Episode) -> Messages:
    return with_system(INSTRUCTIONS + MODE_SENTENCES[episode.mode], episode.example)


def classify(turn: Turn, before: str = "") -> str:
    """Set the turn's kind, given the text of the invoke that it answers, if any. Returns its code or its context."""
    segments = split_segments(before + turn.text)[1 if before else 0 :]
    turn.kind = segments[0].kind if segments else "malformed"
    return segments[0].content if segments else ""


def play(run: Run, episode: Episode) -> Game:
    context = episode.prompt
    while True:
        invoke = yield Sample(context, stops=("```\n",))
        code = classify(invoke)
        if invoke.kind != "invoke" or episode.mode == "no_tool" or len(episode.tool_results) == run.settings.max_calls:
            return
        result = yield UseTool(run.python, code)
        context = context + invoke.ids
        raw_output = run.chat.encode(f"<result>\n{result.output}\n</result>\n")
        assimilate = yield Sample(context + raw_output, ("</context>",), run.settings.context_tokens)
        classify(assimilate, before=invoke.text)
        if assimilate.kind != "assimilate":
            return
        context = context + assimilate.ids  # the raw output is gone


def grade(settings: Settings, episode: Episode) -> None:
    """Exact match of a commit. One that was cut off counts only if it was cut right after its answer."""
    segments = split_segments(episode.output)
    last = segments[-1].text if segments and segments[-1].kind == "commit" else ""
    finished = not episode.cut_off or last.rstrip().endswith("}")
    em, _ = grade_answer(episode, rewards.last_boxed(last) if finished else None)
    episode.correct, episode.outcome = bool(em), em


def script(settings: Settings, example: Example, rng: random.Random) -> tuple[Mode, list[str]]:
    uses_tool = len(example.demonstration) > 1
    modes: list[Mode] = ["free", "no_tool", "forced_tool" if uses_tool else "free"]
    mode = rng.choices(modes, weights=[0.7, 0.15, 0.15])[0]
    texts = []
    for step in example.demonstration:
        if step.calls is not None:
            return "free", []
        if step.answer is not None:
            texts.append(f"{step.think} \\boxed{{{step.answer}}}")
        elif mode != "no_tool":
            code = (
                step.python if step.search is None else f"print(search({json.dumps(step.search, ensure_ascii=False)}))"
            )
            texts += [f"{step.think}\n```python\n{code}\n```\n", f"<context> {step.context} </context>"]
    return mode, texts


# Values and tiers


def boundary_values(episode: Episode) -> list[float]:
    """V(s_k) for each segment: the value at its first token, which is read before that token."""
    return [float(turn.values[0]) for turn in episode.turns if turn.values is not None]


def set_targets(episode: Episode) -> None:
    """Each V(s_k) is fitted to the episode's reward."""
    if not 0 <= episode.reward <= 1:
        raise ValueError(f"CARL's critic predicts a probability, so rewards must be from 0 to 1, not {episode.reward}")
    for turn in episode.turns:
        turn.returns = torch.tensor([episode.reward])


def tool_free_tries(run: Run, examples: list[Example], sampler: Sampler) -> list[Group]:
    groups = [run.start(example, ["no_tool"] * run.settings.tier_samples) for example in examples]
    run.play(groups, run.settings.temperature, sampler)
    return groups


def tier(tries: Group) -> int:
    """Tier 2 is within the model's own knowledge, and Tier 1 beyond it."""
    return 2 if any(episode.correct for episode in tries) else 1


def measure(run: Run, episodes: list[Episode]) -> None:
    """Tiers come from the warm-started model, so that they are the same before and after RL."""
    run.seed("tiers")
    groups = tool_free_tries(run, [episode.example for episode in episodes], run.reference)
    if run.method.shared_critic:
        run.score_values(turns_of(episodes) + [tries[0].turns[0] for tries in groups])
    for episode, tries in zip(episodes, groups, strict=True):
        episode.details |= {"tier": tier(tries), "value_without_tools": boundary_values(tries[0])[:1]}
        episode.metrics[f"tier{tier(tries)}_accuracy"] = float(episode.correct)
        episode.metrics[f"tier{tier(tries)}_calls"] = len(episode.tool_results)
        episode.metrics["tier2_share"] = tier(tries) - 1


def summarise(episodes: list[Episode]) -> Metrics:
    """How good the critic is, where there is one."""
    episodes = [episode for episode in episodes if boundary_values(episode)]
    if not episodes:
        return {}
    tiers = [episode.details["tier"] == 2 for episode in episodes]
    first_values, correct = [boundary_values(e)[0] for e in episodes], [episode.correct for episode in episodes]
    values, outcomes, signs = [], [], []
    for episode in episodes:
        boundaries = boundary_values(episode)
        values += boundaries
        outcomes += [episode.outcome] * len(boundaries)
        for turn, before, after in zip(episode.turns, boundaries, boundaries[1:], strict=False):
            if turn.tools:  # the value should rise just when the tool's output holds the answer
                signs.append((after > before) == rewards.contains_answer(turn.tools[0].output, episode.example.answers))
    return {
        "auc": auc([episode.details["value_without_tools"][0] for episode in episodes], tiers),
        "ece": expected_calibration_error(first_values, correct),
        "explained_variance": explained_variance(values, outcomes),
        "sign_accuracy": fmean(signs) if signs else None,
        "calibration": calibration_bins(first_values, correct),
    }


# The method


def warm_up_critic(run: Run, step: int) -> Metrics:
    """Tier some questions, and fit the critic to outcomes drawn evenly from tier x (no tool, forced tool)."""
    settings = run.settings
    examples = run.world.share(run.draw(run.dataset.train, settings.prepare_prompts, "prepare", step))
    without = tool_free_tries(run, examples, run.sampler)
    forced = [run.start(example, ["forced_tool"] * 2) for example in examples]
    run.play(forced, settings.temperature)
    buckets: dict[tuple[int, Mode], list[Episode]] = {}
    for tries, with_tool in zip(run.gather(without), run.gather(forced), strict=True):
        for episode in tries + with_tool:
            set_targets(episode)
            buckets.setdefault((tier(tries), episode.mode), []).append(episode)
    size = settings.prepare_prompts  # from each bucket, with replacement; copies, so that each counts in the loss
    drawn = [episode for bucket in buckets.values() for episode in run.random.choices(bucket, k=size)]
    copies = [[replace(episode, turns=[replace(turn) for turn in episode.turns])] for episode in drawn]
    logged = run.update(copies, replace(run.objective, lr=settings.prepare_lr, policy=False))
    logged |= {f"tier{tier}_{mode}": fmean(e.reward for e in bucket) for (tier, mode), bucket in buckets.items()}
    return logged | (check_gates(run) if step + 1 == settings.prepare_steps else {})


def check_gates(run: Run) -> Metrics:
    """Score the critic on held-out questions. A missed gate is a warning."""
    examples = run.world.share(run.dataset.held_out[: 8 * run.settings.prepare_prompts])
    groups = [run.start(example, ["forced_tool"]) for example in examples]
    run.play(groups, run.settings.temperature)
    measure(run, episodes_of(groups))
    scores = summarise(episodes_of(run.gather(groups)))
    for name, gate in GATES.items():
        if run.world.leader and (scores[name] is None or scores[name] < gate):
            found = "could not be measured" if scores[name] is None else f"is {scores[name]:.2f}"
            print(
                f"warning: the critic's {name} {found}, short of {gate}; more --prepare-steps may help", file=sys.stderr
            )
    return {name: scores[name] for name in GATES}


def credit(run: Run, groups: list[Group]) -> None:
    episodes = episodes_of(groups)
    run.score_old(turns_of(episodes))  # log-probabilities and values, in one pass
    for episode in episodes:
        set_targets(episode)
        advantages = segment_advantages(torch.tensor(boundary_values(episode)), episode.reward)  # (segments,)
        for turn, advantage in zip(episode.turns, advantages.tolist(), strict=True):
            turn.advantages = torch.full((len(turn.ids),), advantage)
        episode.metrics["opposite_signs"] = float(advantages.min() < 0 < advantages.max())


TASK = Task(
    "carl", prompt, play, grade, script, needs_answer, builtin.generate, ("python", "search"), measure, summarise
)
METHOD = Method(credit, TASK, shared_critic=True, prepare=warm_up_critic)
