"""What a run writes down: its folder, its settings, a row per step and per episode, and the closing table."""

import json
import os
from dataclasses import asdict
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from chat import Chat
from episode import Episode, Group, Turn
from run import Metrics, means
from settings import Settings

LOGS = {"sft": "warm_start.jsonl", "prepare": "prepare.jsonl", "rl": "metrics.jsonl", "episodes": "rollouts.jsonl"}
RESULTS = ("config.yaml", "eval.json", "model", "best", "checkpoints", "report.html", *LOGS.values())


def numbered(first: Path, number: int) -> Path:
    return first if number == 1 else first.with_name(f"{first.name}-{number}")


def claim_folder(first: Path) -> Path:
    """Make the first of runs/name, runs/name-2, ... that does not exist yet."""
    first.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        try:
            numbered(first, number).mkdir()
            break
        except FileExistsError:
            continue
    return numbered(first, number)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a crash leaves the old one or the new one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_settings(out: Path, settings: Settings) -> None:
    write_text(out / "config.yaml", yaml.safe_dump(asdict(settings), sort_keys=False))


def batch_metrics(groups: list[Group]) -> Metrics:
    """What one RL step's episodes were like."""
    episodes = [episode for group in groups for episode in group]
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "accuracy": fmean(episode.correct for episode in episodes),
        "tool_calls": fmean(len(episode.tool_results) for episode in episodes),
        "length": fmean(episode.sampled_tokens for episode in episodes),
        "sampled_tokens": sum(episode.sampled_tokens for episode in episodes),
        "cut_off": fmean(episode.cut_off for episode in episodes),
        "tied_groups": fmean(len({episode.reward for episode in group}) == 1 for group in groups),
        **{f"reward_{name}": value for name, value in means([episode.parts for episode in episodes]).items()},
        **means([episode.metrics for episode in episodes]),
    }


def turn_row(turn: Turn, chat: Chat, with_tokens: bool) -> Metrics:
    assert turn.advantages is not None
    row: Metrics = {"kind": turn.kind, "text": turn.text, "stop": turn.stop, "advantage": turn.advantages.mean().item()}
    if turn.tools:
        row["tool_output"] = "\n".join(result.output for result in turn.tools)
    if turn.values is not None:
        row["value"] = turn.values[0].item()
    if with_tokens:
        row["tokens"] = chat.pieces(turn.ids)
        row["token_advantages"] = [round(advantage, 4) for advantage in turn.advantages.tolist()]
    return row


def episode_rows(step: int, groups: list[Group], chat: Chat) -> list[Metrics]:
    """A row per episode. The group whose rewards differ most is also written token by token, for the report."""
    shown = max(groups, key=lambda group: max(e.reward for e in group) - min(e.reward for e in group))

    def row(number: int, episode: Episode) -> Metrics:
        return {
            "step": step,
            "group": number,
            "id": episode.example.id,
            "mode": episode.mode,
            "prompt": chat.decode(episode.prompt),
            "reward": episode.reward,
            "parts": episode.parts,
            "correct": episode.correct,
            "tool_calls": len(episode.tool_results),
            "turns": [turn_row(turn, chat, with_tokens=groups[number] is shown) for turn in episode.turns],
            "details": episode.details,
        }

    return [row(number, episode) for number, group in enumerate(groups) for episode in group]


class Logs:
    """The run's JSON Lines files, cut back to `sizes` on opening so that a resumed run repeats no row."""

    def __init__(self, out: Path, settings: Settings, sizes: dict[str, int]) -> None:
        self.out, self.sizes = out, dict(sizes)
        for name in LOGS.values():
            if name in (LOGS["rl"], LOGS["episodes"]) or (out / name).exists():
                with (out / name).open("ab") as file:
                    file.truncate(min(sizes.get(name, 0), file.tell()))
        self.track = open_tracker(out, settings)

    def write(self, phase: str, row: Metrics, episodes: list[Metrics]) -> None:
        """Add one step. `sizes` moves on only once all of it is written."""
        sizes = {}
        for name, rows in ((LOGS[phase], [row]), (LOGS["episodes"], episodes)):
            with (self.out / name).open("ab") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
                sizes[name] = file.tell()
        self.sizes |= sizes
        self.track(phase, row)

    def flush(self) -> None:
        for name in self.sizes:
            flush(self.out / name)


def open_tracker(out: Path, settings: Settings) -> Any:
    """A function that sends a phase's row to TensorBoard or to Weights & Biases, if one was asked for."""
    try:
        if settings.tracker == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(out / "tensorboard"))
        elif settings.tracker == "wandb":
            import wandb

            wandb.init(
                project=os.environ.get("WANDB_PROJECT", "nanotoolrl"), name=out.name, dir=out, config=asdict(settings)
            )
            wandb.define_metric("*", step_metric="step")
    except ImportError as error:
        raise ImportError(f"--tracker {settings.tracker} needs: pip install {settings.tracker}") from error

    def track(phase: str, row: Metrics) -> None:
        numbers = {f"{phase}/{name}": value for name, value in row.items() if isinstance(value, int | float)}
        if settings.tracker == "tensorboard":
            for name, value in numbers.items():
                writer.add_scalar(name, value, row["step"])
            writer.flush()
        elif settings.tracker == "wandb":
            wandb.log(numbers | {"step": row["step"]})

    return track


def print_table(rows: dict[str, Metrics]) -> None:
    """A row of scores for each name, with accuracy's 95% interval."""
    names = dict.fromkeys(name for row in rows.values() for name, value in row.items() if isinstance(value, float))
    columns = [name for name in names if name != "accuracy"]
    table = [["", "count", "accuracy", "95% interval", *columns]]
    for label, row in rows.items():
        cells = ["-" if row.get(name) is None else f"{row[name]:.3f}" for name in columns]
        table.append(
            [label, str(row["count"]), f"{row['accuracy']:.3f}", "{:.3f}-{:.3f}".format(*row["interval"]), *cells]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for label, *cells in table:
        print(
            label.ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)),
            sep="  ",
        )
