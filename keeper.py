"""Keeps a run safe while it trains: its folder, its place in the phases, its logs, its checkpoints, and Ctrl-C."""

import argparse
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from tqdm import tqdm

import checkpoints
from episode import Group
from evaluate import play_held_out, summarise
from inputs import check_tools, find_model, load_dataset, open_run, read_inputs, write_pocket
from parallel import SharedError, World
from records import RESULTS, Logs, batch_metrics, claim_folder, episode_rows, print_table, write_json, write_settings
from run import Metrics, Run
from settings import FIELDS, Settings, read_yaml

Step = Callable[[Run, int], tuple[Metrics, list[Group]]]
EARLY_STEPS = 3  # a run that cannot learn is told so after this many


def default_folder(given: dict[str, Any]) -> Path:
    return Path("runs") / Path(given.get("method", Settings.method)).stem


def resumed_settings(out: Path | None, given: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The folder to resume, which is the method's newest unless named, and its settings with those that may change."""
    if out is None:
        first = default_folder(given)
        pattern = f"{first.name}*/config.yaml" if "method" in given else "*/config.yaml"
        found = [config.parent for config in first.parent.glob(pattern)]
        out = max(found, key=lambda folder: folder.stat().st_mtime, default=first)
    if not (out / "config.yaml").exists():
        raise FileNotFoundError(f"there is no run to resume in {out}")
    stored = read_yaml(out / "config.yaml")
    for name, value in given.items():
        if value not in (stored.get(name, value), "auto") and not FIELDS[name].metadata["free"]:
            raise ValueError(f"cannot resume {out} with {name} = {value}: it was started with {name} = {stored[name]}")
    return out, stored | {name: value for name, value in given.items() if FIELDS[name].metadata["free"]}


class Keeper:
    def __init__(self, flags: argparse.Namespace, given: dict[str, Any]) -> None:
        out: Path | None = flags.out
        if flags.resume:
            out, given = resumed_settings(out, given)
        elif out and (taken := [name for name in RESULTS if (out / name).exists()]):
            raise FileExistsError(
                f"{out} already holds {taken[0]}: add --resume to go on with it, or choose another --out"
            )
        inputs = read_inputs(given)
        settings, dataset, world = inputs.settings, load_dataset(inputs), World(inputs.settings.device)
        if settings.steps and settings.group == 1 and settings.estimator == "grpo" and not inputs.method.shared_critic:
            raise ValueError("GRPO compares the episodes of a group, so --group must be at least 2")
        if settings.prompts < world.size:
            raise ValueError(
                f"--prompts {settings.prompts} leaves some of the {world.size} processes without an example"
            )
        check_tools(inputs, dataset)
        model = None if settings.model == "pocket" else find_model(settings.model)

        self.out = out = world.gather([out or claim_folder(default_folder(given))] if world.leader else [])[0]
        out.mkdir(parents=True, exist_ok=True)
        if model is None and not flags.resume:
            with checkpoints.new_folder(out / "pocket", world) as folder:
                if world.leader:
                    write_pocket(folder, inputs, dataset)
        self.run = run = open_run(inputs, dataset, model or out / "pocket", world)
        if run.method.check:
            run.method.check(run)
        self.state = checkpoints.restore(run, out)
        if settings.steps < self.state.steps["rl"]:
            raise ValueError(
                f"cannot resume {out} with steps = {settings.steps}: it has taken {self.state.steps['rl']}"
            )
        self.weights_recorded = self.optimiser_steps()
        self.unsaved = self.stop_requested = False
        if world.leader:
            self.logs = Logs(out, settings, self.state.log_sizes)
            settings.dtype = "bf16" if run.dtype == torch.bfloat16 else "fp32"
            write_settings(out, settings)
            print(f"{'resuming' if flags.resume else 'training in'} {out}", file=sys.stderr)

    def optimiser_steps(self) -> int:
        return sum(learner.steps_taken for learner in self.run.learners().values())

    # Stopping

    def __enter__(self) -> "Keeper":
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        self.handlers = {number: signal.signal(number, self.on_signal) for number in numbers}
        return self

    def on_signal(self, number: int, frame: Any) -> None:
        if self.stop_requested and self.run.world.size == 1:
            raise KeyboardInterrupt
        self.stop_requested = True
        tqdm.write("stopping after this step, to save it", file=sys.stderr)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """After an error, save the finished steps, if the failed one has not yet changed the weights."""
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        can_save = self.run.world.size == 1 or isinstance(error, SharedError)
        if error and self.unsaved and can_save and self.optimiser_steps() == self.weights_recorded:
            self.save()
        if error and self.run.world.leader and checkpoints.saved(self.out):
            print(f"to go on from the last checkpoint, add: --resume --out {self.out}", file=sys.stderr)

    def stop_if_requested(self) -> None:
        if any(self.run.world.gather([self.stop_requested])):
            self.save()
            raise KeyboardInterrupt

    def save(self) -> None:
        self.unsaved = False
        if self.run.world.leader:
            self.logs.flush()
            self.state.log_sizes = self.logs.sizes
        checkpoints.save(self.run, self.state, self.out)

    # Phases. Each skips what a resumed run has done.

    def phase(self, name: str, steps: int, take_step: Step) -> None:
        run, done, rows = self.run, self.state.steps, []
        titles = {"sft": "warm start", "prepare": "critic warm-up", "rl": "RL"}
        if done[name] >= steps:
            return
        if done[name] == 0:  # each phase has a loss of its own, so Adam starts afresh
            run.policy.optimizer.state.clear()
        with tqdm(
            desc=titles[name], initial=done[name], total=steps, mininterval=1, disable=not run.world.leader
        ) as bar:
            while done[name] < steps:
                if (
                    name == "rl"
                    and done[name]
                    and run.settings.eval_every
                    and done[name] % run.settings.eval_every == 0
                ):
                    self.evaluate(f"step_{done[name]}")
                self.stop_if_requested()
                rows = [*rows[-EARLY_STEPS + 1 :], self.step(name, take_step)]
                shown = [key for key in ("reward", "accuracy", "nll", "value_loss") if key in rows[-1]][:2]
                bar.set_postfix({key: f"{rows[-1][key]:.3f}" for key in shown}, refresh=False)
                bar.update()
                if name == "rl" and done[name] == EARLY_STEPS and run.world.leader:
                    warn_if_stuck(rows)
                if done[name] == steps or (run.settings.save_every and done[name] % run.settings.save_every == 0):
                    self.save()

    def step(self, phase: str, take_step: Step) -> Metrics:
        run, number, started = self.run, self.state.steps[phase], time.perf_counter()
        run.seed(phase, number)
        run.seconds.clear()
        logged, groups = take_step(run, number)
        row = {"step": number + 1} | (batch_metrics(groups) if groups else {}) | logged
        if run.world.leader:
            episodes = episode_rows(number + 1, groups, run.chat) if groups else []
            row |= {"seconds": time.perf_counter() - started} | {f"seconds_{k}": v for k, v in run.seconds.items()}
            self.logs.write(phase, row, episodes)
        self.state.steps[phase] += 1
        self.weights_recorded, self.unsaved = self.optimiser_steps(), True
        return row

    def end_warm_start(self) -> None:
        """Make the model as it is now the reference, unless a resumed run has one."""
        if not self.state.warm_started:
            self.run.policy.publish()
            self.run.end_warm_start(checkpoints.save_reference(self.run, self.out))
            self.state.warm_started = True

    def evaluate(self, name: str) -> None:
        """Score the held-out examples under this name, and keep the model if it is the best since the warm start."""
        run, scores = self.run, self.state.scores
        if name in scores:
            return
        self.stop_if_requested()
        result = summarise(run.task, play_held_out(run, run.dataset.held_out)) | {"step": self.state.steps["rl"]}
        best = max((other["accuracy"] for stage, other in scores.items() if stage != "base"), default=-1.0)
        if run.settings.eval_every and name != "base" and result["accuracy"] > best:
            checkpoints.export(run, self.out / "best")
        scores[name], self.unsaved = result, True
        if run.world.leader:
            write_json(self.out / "eval.json", scores)
            self.logs.track("held_out", result)
            tqdm.write(f"held-out accuracy, {name}: {result['accuracy']:.3f}", file=sys.stderr)

    def finish(self) -> None:
        """Export the model, score it, and print the closing table."""
        run, scores = self.run, self.state.scores
        checkpoints.export(run, self.out / "model")
        if not self.state.steps["rl"] and not self.state.steps["prepare"]:
            scores["final"] = scores["sft"]
        self.evaluate("final")
        self.unsaved = False  # "final" stays out of the checkpoints, since a run can be resumed with more --steps
        if run.world.leader:
            write_json(self.out / "eval.json", scores)
            rows = {}
            for stage, title in {"base": "base", "sft": "after warm start", "final": "after RL"}.items():
                rows[title], categories = scores[stage], scores[stage]["categories"]
                rows |= {f"  {title}: {name}": values for name, values in categories.items() if len(categories) > 1}
            print_table(rows)
            print(f"the model is in {self.out / 'model'}")
        run.world.close()


def warn_if_stuck(rows: list[Metrics]) -> None:
    if all(row["cut_off"] == 1 for row in rows):
        advice = "every output so far was cut off: raise --max-new-tokens or --max-context, or --sft-steps"
    elif all(row["tied_groups"] == 1 for row in rows):
        remedy = "try harder data" if rows[-1]["accuracy"] > 0.5 else "try more --sft-steps, or easier data"
        advice = f"every group so far was tied, so no episode stands out to learn from: {remedy}, or a larger --group"
    else:
        return
    tqdm.write(f"warning: {advice}", file=sys.stderr)
