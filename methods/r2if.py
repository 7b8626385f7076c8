"""R2IF (arXiv:2604.20316): function calling with reasoning that earns its keep, and its baseline ToolRL.

One turn: <reason>...</reason><tool>[f(a=1)]</tool>. The reward is R = 3 R_binary + R_cer + R_smv, where CER asks
whether the reasoning helps a frozen student make the call, and SMV whether it explains each parameter.
"""

import json
import random
import zlib
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

import rewards
from chat import Chat, Messages
from data import Example
from data.builtin import calls as builtin
from data.example import Json
from encoder import Encoder
from episode import Episode, Game, Group, Mode, Sample
from model import frozen_copy, load_model, model_folder
from rollout import Sampler
from run import Method, Run, Task
from search import words
from settings import Settings

from .common import credit_outcomes, episodes_of, with_system

INSTRUCTIONS = "Reply as <reason>...</reason><tool>[name(parameter=value)]</tool>, with [] if no tool fits.\nTools:"
NO_REASONING = "<reason></reason>"


# The task


def describe(tool: Json) -> str:
    """A tool in a line per parameter, at about half the tokens of its JSON. Whatever else its schema says stays JSON."""
    lines = [f"{tool['name']}: {tool.get('description', '')}"]
    schema = tool.get("parameters") or {}
    for name, parameter in schema.get("properties", {}).items():
        optional = "" if name in schema.get("required", []) else ", optional"
        rest = {key: value for key, value in parameter.items() if key not in ("type", "description")}
        details = [parameter.get("description"), rest and json.dumps(rest, ensure_ascii=False)]
        lines.append(
            f"- {name} ({parameter.get('type', 'any')}{optional}): {' '.join(map(str, filter(None, details)))}"
        )
    return "\n".join(lines)


def prompt(episode: Episode) -> Messages:
    return with_system("\n".join([INSTRUCTIONS, *map(describe, episode.example.tools)]), episode.example)


def play(run: Run, episode: Episode) -> Game:
    turn = yield Sample(episode.prompt)
    turn.kind = "call"


def read_output(output: str) -> tuple[str | None, list[Json] | None]:
    """The reasoning, None if the format is broken, and the calls, None if they do not parse either."""
    blocks = rewards.parse_reasoned_call(output)
    return (None, None) if blocks is None else (blocks[0], rewards.parse_calls(blocks[1]))


def is_right(example: Example, output: str) -> bool:
    _, calls = read_output(output)
    if calls is None or example.calls is None:
        return False
    return rewards.calls_match(calls, example.calls, example.tools, example.accepted)


def grade(settings: Settings, episode: Episode) -> None:
    example, (reasoning, calls) = episode.example, read_output(episode.output)
    episode.answer = None if calls is None else rewards.format_calls(calls)
    episode.correct = is_right(example, episode.output)
    episode.outcome = float(episode.correct)
    episode.metrics["well_formed"] = float(calls is not None)
    episode.metrics["call_in_reasoning"] = float(rewards.reasoning_contains_call(reasoning or "", calls or []))
    if example.calls == []:
        episode.metrics["refusals_right"] = float(episode.correct)
        episode.metrics["refusals_right_lenient"] = float(rewards.lenient_refusal(episode.output))


def script(settings: Settings, example: Example, rng: random.Random) -> tuple[Mode, list[str]]:
    """Some demonstrations give no reasoning: a student that had never seen that would flatter every CER."""
    if example.calls is None:
        return "free", []
    reasoning = "" if rng.random() < settings.empty_reasoning else example.reasoning
    return "free", [f"<reason>{reasoning}</reason>\n<tool>{rewards.format_calls(example.calls)}</tool>"]


def unsuited(settings: Settings, example: Example) -> str | None:
    if example.calls is None and not (settings.reward and example.tools):
        return "it has no tools with gold calls; questions with answers are for eapo, carl, chatr1 and searchr1"
    return None


# CER: does the reasoning help a student?


@cache
def other_student(run: Run) -> Sampler:
    folder = model_folder(run.settings.student)
    return run.sampler_for(frozen_copy(load_model(str(folder), run.world.device, run.dtype)), Chat(folder))


def student_outcomes(run: Run, beginnings: list[tuple[Example, list[list[int]]]]) -> list[list[list[bool]]]:
    """Let the student finish each beginning of each example K times, and say which of its calls are right."""
    settings = run.settings
    student = other_student(run) if settings.student else run.reference
    groups, begun = [], {}
    for example, openings in beginnings:
        ids = student.chat.prompt(prompt(Episode(example)))
        groups.append([Episode(example, prompt=ids) for _ in range(len(openings) * settings.student_samples)])
        for index, episode in enumerate(groups[-1]):
            opening = openings[index // settings.student_samples]
            begun[episode] = student.chat.encode(run.chat.decode(opening)) if settings.student else opening

    def finish(episode: Episode) -> Game:
        # A right call is about as long as the gold, so a student that goes on for several times that is cut off.
        gold = student.chat.encode(rewards.format_calls(episode.example.calls or []))
        yield Sample(episode.prompt + begun[episode], ("</tool>",), min(settings.max_new_tokens, 64 + 3 * len(gold)))

    student.play([group for group in groups if group], finish, settings.student_temperature)
    outcomes = []
    for group in groups:
        right = [is_right(e.example, student.chat.decode(begun[e]) + up_to_tool_end(e.output)) for e in group]
        outcomes.append(
            [right[at : at + settings.student_samples] for at in range(0, len(right), settings.student_samples)]
        )
    return outcomes


def up_to_tool_end(text: str) -> str:
    """The token that completes the stop string may carry more after it."""
    return "".join(text.partition("</tool>")[:2])


def reasoning_ids(chat: Chat, episode: Episode) -> tuple[int, ...] | None:
    """The sampled ids through the end of the reason block; None for a malformed output."""
    if read_output(episode.output)[1] is None:
        return None
    turn = episode.turns[0]
    return tuple(turn.ids[: chat.token_at(turn.ids, turn.text.index("</reason>") + len("</reason>") - 1) + 1])


def cer_rewards(run: Run, groups: list[Group], known_bases: dict[str, list[bool]]) -> list[float]:
    """v(reasoning) - v_base for every episode. Each distinct reasoning is scored once, and each example's base once."""
    empty = tuple(run.chat.encode(NO_REASONING))
    keys = [str(zlib.crc32(repr(group[0].prompt).encode())) + group[0].example.id for group in groups]
    reasonings = [[reasoning_ids(run.chat, episode) for episode in group] for group in groups]
    wanted = []
    for key, ids in zip(keys, reasonings, strict=True):
        distinct = [reasoning for reasoning in dict.fromkeys(ids) if reasoning and reasoning != empty]
        wanted.append(distinct if key in known_bases else [empty, *distinct])
    beginnings = [(group[0].example, [list(ids) for ids in w]) for group, w in zip(groups, wanted, strict=True)]
    cers = []
    for key, ids, asked, outcomes in zip(keys, reasonings, wanted, student_outcomes(run, beginnings), strict=True):
        results: dict[tuple[int, ...] | None, list[bool]] = dict(zip(asked, outcomes, strict=True))
        results[empty] = known_bases.setdefault(key, results.get(empty, []))
        cers += [rewards.cer_reward(results.get(reasoning, []), results[empty]) for reasoning in ids]
    return cers


def measure_ace(run: Run, episodes: list[Episode]) -> None:
    """ACE is the mean CER on held-out examples."""
    count = -(-run.settings.ace_examples // run.world.size) or len(episodes)
    chosen = [episode for episode in episodes[:count] if episode.example.calls is not None]
    for episode, cer in zip(chosen, cer_rewards(run, [[episode] for episode in chosen], {}), strict=True):
        episode.metrics["ace"] = cer


# SMV: does the reasoning explain each parameter?


def count_words(texts: list[str]) -> Tensor:
    """Unit vectors of word counts: an encoder that needs no download."""
    columns = {word: column for column, word in enumerate(sorted({word for text in texts for word in words(text)}))}
    counts = torch.zeros(len(texts), len(columns))
    for row, text in enumerate(texts):
        for word in words(text):
            counts[row, columns[word]] += 1
    return torch.nn.functional.normalize(counts, dim=1)


@cache
def load_encoder(name: str, device: str) -> Callable[[list[str]], Tensor]:
    return count_words if name == "words" else Encoder(name, device)


def smv_rewards(run: Run, episodes: list[Episode]) -> list[float]:
    """The mean over gold parameters of specification, modification and value, for the correct episodes."""
    said = {e: rewards.sentences(read_output(e.output)[0] or "") for e in episodes if e.correct}
    notes = [text for e in said for note in e.example.annotations for text in (note.specification, note.modification)]
    texts = list(
        dict.fromkeys(text for text in [*notes, *(s for sentences in said.values() for s in sentences)] if text)
    )
    vectors = dict(zip(texts, load_encoder(run.settings.encoder, str(run.world.device))(texts).cpu(), strict=True))

    def best_cosine(episode: Episode, annotation: str | None) -> float | None:
        if not annotation:
            return None
        return max((float(vectors[sentence] @ vectors[annotation]) for sentence in said[episode]), default=0.0)

    smvs = []
    for episode in episodes:
        scores, calls, gold = {}, read_output(episode.output)[1] or [], episode.example.calls or []
        for note in episode.example.annotations if episode.correct else []:
            name = gold[note.call]["name"]
            carried = any(call["name"] == name and note.parameter in call["arguments"] for call in calls)
            cosines = best_cosine(episode, note.specification), best_cosine(episode, note.modification)
            label = f"{note.call + 1}. {name}.{note.parameter}"
            scores[label] = rewards.smv_parameter(*cosines, carried, run.settings.smv_threshold)
        episode.details["smv"] = scores
        smvs.append(rewards.smv_reward(list(scores.values()), episode.correct))
    return smvs


# The method and its baseline


def credit(run: Run, groups: list[Group]) -> None:
    settings, episodes = run.settings, episodes_of(groups)
    cers = smvs = [0.0] * len(episodes)
    if settings.cer_weight:
        with run.timed("cer"):
            cers = cer_rewards(run, groups, run.memory.setdefault("student_without_reasoning", {}))
    if settings.smv_weight:
        with run.timed("smv"):
            smvs = smv_rewards(run, episodes)
    weights = (settings.binary_weight, settings.cer_weight, settings.smv_weight)
    for episode, cer, smv in zip(episodes, cers, smvs, strict=True):
        episode.parts |= {"binary": episode.outcome, "cer": cer, "smv": smv}
        episode.reward = rewards.r2if_reward(episode.outcome, cer, smv, *weights)
    credit_outcomes(run, groups)


def check(run: Run) -> None:
    """Fetch the other models now, not after the warm start."""
    if run.settings.smv_weight:
        load_encoder(run.settings.encoder, str(run.world.device))
    if run.settings.student:
        other_student(run)


def credit_toolrl(run: Run, groups: list[Group]) -> None:
    """ToolRL (arXiv:2504.13958): a format reward, and partial credit for names, parameters and values."""
    for episode in episodes_of(groups):
        example, (reasoning, calls) = episode.example, read_output(episode.output)
        form, correctness = rewards.toolrl_reward(reasoning is not None, calls, example.calls or [], example.accepted)
        episode.parts |= {"format": form, "correctness": episode.outcome if run.settings.reward else correctness}
        episode.reward = episode.parts["format"] + episode.parts["correctness"]
    credit_outcomes(run, groups)


TASK = Task("r2if", prompt, play, grade, script, unsuited, builtin.generate, measure=measure_ace)
METHOD = Method(credit, TASK, check=check)
TOOLRL = Method(credit_toolrl, TASK)
