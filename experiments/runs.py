"""Trains an experiment's runs side by side: every seed's warm start, and then the arms."""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import train
from folders import resumed_settings
from run import Metrics

from .plan import WARM_START, Experiment


def final_scores(out: Path) -> Metrics | None:
    return json.loads((out / "eval.json").read_bytes()).get("final") if (out / "eval.json").exists() else None


def finish_run(settings: dict[str, Any], out: Path) -> Metrics:
    """A run's final scores. It is trained or resumed unless it has them, and what it prints goes to a log beside it."""
    begun = (out / "config.yaml").exists()
    steps_differ = begun and resumed_settings(out, {})[1]["steps"] != settings["steps"]
    if begun:
        resumed_settings(out, settings)  # refuses a run that was started with other settings
    if steps_differ or final_scores(out) is None:
        started, log = time.perf_counter(), out.with_name(f"{out.name}.log")
        out.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
            train.main(argparse.Namespace(out=out, resume=begun), settings)
        print(f"{out}: {(time.perf_counter() - started) / 60:.1f} minutes", file=sys.stderr)
    scores = final_scores(out)
    assert scores is not None
    return scores


def run_all(experiment: Experiment, seeds: list[int], out: Path, jobs: int) -> dict[str, list[Metrics]]:
    """Each arm's final scores, seed by seed."""
    print(f"training in {out}; each run has a log there", file=sys.stderr)
    scores: dict[str, list[Metrics]] = {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for arms in ([WARM_START], [arm for arm in experiment.arms if arm != WARM_START]):
            runs = [(arm, seed, out / f"seed{seed}") for seed in seeds for arm in arms]
            settings = [experiment.settings_of(*run) for run in runs]
            results = pool.map(finish_run, settings, [folder / arm for arm, _, folder in runs])
            for (arm, _, _), result in zip(runs, results, strict=True):
                scores.setdefault(arm, []).append(result)
    return {arm: scores[arm] for arm in experiment.arms}
