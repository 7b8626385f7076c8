"""Every setting, in one dataclass from which the flags and the YAML keys are derived.

Later sources win: the defaults here, the task's file in configs/, the method's file, `--config`, then flags.
A file's `builtin:` section applies only without `--data`, and its `pocket:` section only with `--model pocket`.
This file loads no heavy library, so `--help` is quick.
"""

import argparse
import difflib
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

CONFIGS = Path(__file__).parent / "configs"
SECTIONS: dict[str, Callable[[dict[str, Any]], bool]] = {
    "builtin": lambda run: not run.get("data") and not run.get("eval_data"),
    "pocket": lambda run: run.get("model") == "pocket",
}


def setting(default: Any, meaning: str, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A field with its help line and its range. A `free` setting may be changed when a run is resumed."""
    return field(default=default, metadata={"help": meaning, "range": (low, high), "free": free})


@dataclass
class Settings:
    # What to train
    method: str = setting("r2if", "r2if, eapo, carl, chatr1; sft, grpo, ppo, toolrl, searchr1; or your own FILE.py")
    task: str = setting("", "a baseline's task: r2if, eapo, carl, chatr1, searchr1 or tools (default: by the data)")
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "a hub name, a folder, or pocket")
    data: tuple[str, ...] = setting((), "data files (default: the built-in task)")
    eval_data: tuple[str, ...] = setting((), "held-out files (default: a split of the data)")
    reward: str = setting("", "FILE.py:NAME of score(example, episode), in place of the outcome reward")
    tools: str = setting("", "FILE.py whose functions are the tools, for eapo, grpo, ppo, sft or your own method")
    seed: int = setting(0, "decides the order of examples, the samples and new weights", high=2**32 - 1)
    data_seed: int = setting(0, "decides the built-in data and the held-out split", high=2**32 - 1)

    # Evaluation and saving
    eval_size: int = setting(200, "held-out examples to score; 0 for all")
    eval_start: bool = setting(True, "score the model before and after the warm start, as well as at the end")
    eval_every: int = setting(0, "RL steps between evaluations, keeping the best model; 0 for none", free=True)
    bertscore: str = setting("", "also report the answers' BERTScore with this model, such as roberta-large")
    save_every: int = setting(20, "steps between checkpoints; 0 for only at the end of a phase", free=True)
    tracker: Literal["none", "tensorboard", "wandb"] = setting("none", "where else metrics go", free=True)

    # Warm start
    sft_steps: int = setting(50, "supervised steps on demonstrations")
    sft_batch: int = setting(8, "demonstrations a step", low=1)
    sft_lr: float = setting(2e-4, "peak learning rate; it warms up for a tenth of the steps, then falls to 0")
    sft_examples: int = setting(0, "demonstrations to draw from; 0 for all")

    # Rollout
    steps: int = setting(30, "RL steps", free=True)
    prompts: int = setting(4, "examples a step", low=1)
    group: int = setting(8, "episodes for each example", low=1)
    temperature: float = setting(1.0, "for sampling in training; evaluation is greedy")
    max_new_tokens: int = setting(256, "tokens in one turn", low=1)
    max_context: int = setting(4096, "tokens in a context and its turn; longer prompts are left out", low=2)
    max_calls: int = setting(4, "rounds of tool calls in an episode")

    # Tools
    corpus: str = setting("", "passages to search (default: those that come with the questions)")
    retriever: str = setting("bm25", "bm25, dense, an encoder's name, a Search-R1 server's URL, or none")
    top_k: int = setting(3, "passages a search returns", low=1)
    passage_chars: int = setting(500, "characters shown of each passage", low=1)
    tool_timeout: float = setting(5.0, "seconds for one call of Python or of your own tool", low=0.01)
    sandbox: str = setting("", "filled in by the run: which sandbox ran the model's code", free=True)

    # Credit and loss
    estimator: Literal["grpo", "ppo", "reinforce++"] = setting("grpo", "how rewards become advantages")
    divide_by_std: bool = setting(True, "GRPO divides by the group's std; Dr. GRPO does not")
    averaging: Literal["token", "episode", "segment", "fixed"] = setting("token", "how token losses are averaged")
    lr: float = setting(1e-5, "the policy's learning rate")
    clip_low: float = setting(0.2, "the ratio is clipped at 1 - clip_low", high=1)
    clip_high: float = setting(0.2, "and at 1 + clip_high; DAPO uses 0.28")
    kl: float = setting(0.0, "weight of the k3 KL to the warm-started model in the loss")
    kl_reward: float = setting(0.0, "weight of the KL that ppo and reinforce++ take from each token's reward")
    entropy: float = setting(0.0, "weight of the entropy bonus")
    epochs: int = setting(1, "passes over each batch", low=1)
    minibatch: int = setting(0, "episodes in an optimiser step; 0 for the whole batch")
    max_grad_norm: float = setting(1.0, "the gradient is scaled down to this norm", low=1e-6)
    gamma: float = setting(1.0, "GAE's discount", high=1)
    lam: float = setting(1.0, "GAE's lambda", high=1)
    critic_lr: float = setting(1e-5, "learning rate of a separate critic's backbone")
    head_lr: float = setting(1e-4, "learning rate of a value head")
    value_clip: float = setting(0.5, "how far a value may move on one batch; 0 for no limit")

    # R2IF
    binary_weight: float = setting(3.0, "R2IF: weight of the binary reward")
    cer_weight: float = setting(1.0, "R2IF: weight of CER; 0 switches it off")
    smv_weight: float = setting(1.0, "R2IF: weight of SMV; 0 switches it off")
    student: str = setting("", "R2IF: the model that continues a reasoning (default: the warm-started one)")
    student_samples: int = setting(4, "R2IF: continuations of each reasoning, K", low=1)
    student_temperature: float = setting(1.0, "R2IF: their temperature")
    encoder: str = setting("sentence-transformers/all-MiniLM-L6-v2", "R2IF: SMV's encoder, or `words` for word counts")
    smv_threshold: float = setting(0.5, "R2IF: a cosine counts above this", high=1)
    empty_reasoning: float = setting(0.15, "R2IF: share of demonstrations with an empty reason block", high=1)
    terse_reasoning: bool = setting(False, "R2IF: the built-in task's demonstrations leave half their steps unsaid")
    ace_examples: int = setting(64, "R2IF: held-out examples on which ACE is measured; 0 for all")

    # EAPO
    tool_free: int = setting(2, "EAPO: episodes of a group that may not use tools")
    shaping: bool = setting(True, "EAPO: difficulty-aware shaping")
    beta: float = setting(1.0, "EAPO: how fast the reward falls with each needless call")
    reweighting: bool = setting(True, "EAPO: confidence-aware token reweighting")
    rho: float = setting(0.2, "EAPO: share of a turn's tokens that are reweighted", high=1)
    w_pos: float = setting(1.5, "EAPO: weight of doubted tokens in a correct episode")
    w_neg: float = setting(1.5, "EAPO: weight of confident tokens in a wrong episode")
    correct_f1: float = setting(0.5, "EAPO, ChatR1: the F1 from which an answer counts as correct", low=0.01, high=1)

    # CARL
    prepare_steps: int = setting(0, "CARL: steps of critic warm-up")
    prepare_prompts: int = setting(16, "CARL: questions tiered in each of them", low=1)
    prepare_lr: float = setting(5e-7, "CARL: the backbone's learning rate during them")
    tier_samples: int = setting(5, "CARL: tool-free tries; a question is Tier 2 if one is right", low=1)
    context_tokens: int = setting(256, "CARL: tokens in an assimilate segment", low=1)

    # ChatR1
    intent: Literal["f1", "hit", "none"] = setting("f1", "ChatR1: reward a query's F1 with the rewrite, or hit@3")
    alpha: float = setting(0.2, "ChatR1: weight of the intent reward")

    # Hardware
    device: str = setting("auto", "auto, cpu, cuda or cuda:N", free=True)
    dtype: Literal["auto", "bf16", "fp32"] = setting("auto", "compute precision; trained weights stay in fp32")
    lora_rank: int = setting(0, "train LoRA adapters of this rank; 0 trains every weight")
    gradient_checkpointing: bool = setting(False, "recompute activations in the backward pass", free=True)
    micro_tokens: int = setting(0, "tree nodes in one pass; 0 for 1,024 on a CPU and 8,192 on CUDA", free=True)
    cache_tokens: int = setting(0, "tokens sampled together; 0 for 20,480 on a CPU and 131,072 on CUDA", free=True)
    cuda_graphs: bool = setting(True, "replay the decode step from a CUDA graph", free=True)


FIELDS = {entry.name: entry for entry in fields(Settings)}


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def convert(name: str, value: Any) -> Any:
    """A flag's text or a YAML value as the setting's own type. YAML itself reads 1e-6 as text."""
    if name not in FIELDS:
        raise ValueError(f"there is no setting {name!r}{suggestion(name, FIELDS)}")
    kind, (low, high) = FIELDS[name].type, FIELDS[name].metadata["range"]
    if get_origin(kind) is tuple and not isinstance(value, dict):
        return tuple(map(str, value if isinstance(value, list | tuple) else [value] if value else []))
    text = "" if value is None else str(value)
    if kind is str and not isinstance(value, list | dict):
        return text
    if kind is bool and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in get_args(kind):
        return text.lower()
    if kind in (int, float):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and low <= number <= high and (kind is float or number == int(number)):
            return float(number) if kind is float else int(number)
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    expected: dict[Any, str] = {
        str: "text",
        tuple[str, ...]: "a file or a list of files",
        bool: "true or false",
        int: f"a whole number {span}",
        float: f"a number {span}",
    }
    raise ValueError(f"{name} must be {expected.get(kind) or 'one of ' + ', '.join(get_args(kind))}, not {value!r}")


def read_settings(content: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings in a YAML mapping, with those of the sections that apply to a run with the `given` ones."""
    if not isinstance(content, dict) or not all(isinstance(content.get(name, {}), dict) for name in SECTIONS):
        raise ValueError("expected lines of `setting: value`")
    values = {key: value for key, value in content.items() if key not in SECTIONS}
    run = values | given
    for name, applies in SECTIONS.items():
        values |= content.get(name, {}) if applies(run) else {}
    named = {str(key).replace("-", "_"): value for key, value in values.items()}
    return {name: convert(name, value) for name, value in named.items()}


def read_yaml(path: Path, given: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return read_settings(yaml.safe_load(path.read_bytes()) or {}, given or {})
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from error


def find_config(path: Path) -> Path:
    """A file, or else the one of that name in configs/."""
    presets = {file.stem: file for file in CONFIGS.glob("*.yaml")}
    if path.is_file():
        return path
    if str(path) not in presets:
        raise FileNotFoundError(f"--config {path} is neither a file nor in configs/{suggestion(str(path), presets)}")
    return presets[str(path)]


def layered(given: dict[str, Any], task: str, baseline: bool = False) -> Settings:
    """The settings of a run, from those that the user gave and the files of its task and its method.

    A user's own baseline has no file and takes GRPO's, so that it does not inherit a critic from the task's paper.
    """
    values: dict[str, Any] = {}
    method = given.get("method", Settings.method)
    for name in (task, "grpo" if baseline and method.endswith(".py") else method):
        if name.isidentifier() and (CONFIGS / f"{name}.yaml").exists():
            values |= read_yaml(CONFIGS / f"{name}.yaml", given)
    values |= given | {"task": task}
    return Settings(**values)


class Parser(argparse.ArgumentParser):
    """A flag for each setting. A flag's default is shown, but the task's and method's files may change it."""

    def __init__(self, description: str | None, usage: str = "%(prog)s --method M [flags]") -> None:
        super().__init__(description=description, allow_abbrev=False, usage=usage)
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.add_argument(
            "--config", type=Path, metavar="FILE.yaml", help="settings, or the name of a file in configs/"
        )
        self.add_argument("--out", type=Path, metavar="DIR", help="where results go (default: a new folder in runs/)")
        self.add_argument("--debug", action="store_true", help="show the traceback of an error")
        for name, entry in FIELDS.items():
            many = get_origin(entry.type) is tuple
            options: dict[str, Any] = {"nargs": "+", "action": "extend"} if many else {}
            if entry.type is bool:
                options = {"nargs": "?", "const": "true"}
            kinds: dict[Any, str] = {int: "N", float: "X", bool: "true|false", str: name.upper()}
            metavar = "FILE" if many else kinds.get(entry.type) or "|".join(get_args(entry.type))
            meaning = entry.metadata["help"] + ("" if entry.default in ("", ()) else f" [{entry.default}]")
            self.add_argument("--" + name.replace("_", "-"), metavar=metavar, help=meaning, **options)

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")

    def read(self, argv: list[str] | None = None) -> tuple[argparse.Namespace, dict[str, Any]]:
        """All the flags, and the settings that the user gave in them and in `--config`."""
        flags, unknown = self.parse_known_args(argv)
        try:
            if unknown:
                flag = unknown[0].partition("=")[0]
                raise ValueError(f"there is no flag {flag}{suggestion(flag, self._option_string_actions)}")
            given = {name: convert(name, value) for name in FIELDS if (value := getattr(flags, name)) is not None}
            if flags.config:
                path = find_config(flags.config)
                given = read_yaml(path, given) | given
        except (ValueError, OSError) as error:
            self.error(" ".join(str(error).split()))
        return flags, given


def run_command(parser: Parser, command: Callable[[argparse.Namespace, dict[str, Any]], None]) -> None:
    """Run a command line. What the user can put right is reported in one line."""
    flags, given = parser.read()
    try:
        command(flags, given)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        message = " ".join(str(error).split())
        if isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message:
            message = (
                "out of memory. Lower --micro-tokens (training) or --cache-tokens (sampling), add "
                "--gradient-checkpointing, or start a run with --lora-rank 16"
            )
        elif isinstance(error, RuntimeError):
            raise
        if flags.debug:
            raise
        parser.error(message)
