"""Compare our call grader with the bfcl-eval package's own decoder and checker, on the data that the package ships.

    pip install --no-deps --target /tmp/bfcl bfcl-eval==2026.3.23
    python bench/bfcl_agreement.py /tmp/bfcl

Each case is a text that both sides parse and grade. It exits with 1 if they differ other than by a known departure.
"""

import argparse
import copy
import importlib
import itertools
import json
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from rewards import Call, Json, calls_match, format_calls, lenient_refusal, parse_calls, toolrl_reward

SETS = ["simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance"]
DEPARTURES = ["true is not 1", "unparsed is no refusal"]
ODD_VALUES: list[Any] = [None, True, False, 0, 1, 1.0, -2.5, "", "x", [], [1], [True], ["x"], [[]], {}, {"x": 1}, [{}]]


class Leaderboard:
    """The package's grading of a prompted model's text."""

    def __init__(self, folder: Path, scratch: str) -> None:
        sys.path.append(str(folder))
        os.environ["BFCL_PROJECT_ROOT"] = scratch  # importing the package makes folders there
        # Stand-ins for what only API clients and the Java and JavaScript sets need.
        unused = ["constants.model_config", "model_handler.parser.java_parser", "model_handler.parser.js_parser"]
        for module in ["tenacity", "filelock"] + [f"bfcl_eval.{name}" for name in unused]:
            sys.modules[module] = MagicMock()
        self.checker = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
        self.checker.MODEL_CONFIG_MAPPING["model"].underscore_to_dot = False
        self.utils = importlib.import_module("bfcl_eval.model_handler.utils")

    def passes(self, text: str, tools: list[Json], accepted: list[Json], category: str) -> bool:
        try:
            calls = self.utils.default_decode_ast_prompting(text)
        except (SyntaxError, AssertionError, AttributeError):
            return category == "irrelevance"
        if category == "irrelevance":
            return self.utils.is_empty_output(calls)
        try:
            return self.checker.ast_checker(tools, calls, accepted, self.checker.Language.PYTHON, category, "model")[
                "valid"
            ]
        except (AttributeError, TypeError):  # it crashes on some wrong types, such as a number in a list of dicts
            return False


def spellings(option: Any) -> Iterator[Any]:
    """Every value that one accepted value stands for: an accepted dict lists accepted values per key."""
    if isinstance(option, dict) and all(isinstance(values, list) for values in option.values()):
        for values in itertools.product(*option.values()):
            yield {key: value for key, value in zip(option, values, strict=True) if value != ""}
    elif isinstance(option, list):
        yield from map(list, itertools.product(*map(spellings, option)))
    else:
        yield option


def gold_answers(accepted: list[Json], rng: random.Random) -> Iterator[list[Call]]:
    """Every accepted form of every call, while the other calls take one of theirs at random."""
    forms = []
    for entry in accepted:
        [(name, options)] = entry.items()
        choices = [[value for option in values for value in spellings(option)] or [""] for values in options.values()]
        rows = [dict(zip(options, values, strict=True)) for values in itertools.product(*choices)]
        forms.append([{"name": name, "arguments": {k: v for k, v in row.items() if v != ""}} for row in rows])
    for index, own in enumerate(forms):
        for call in own:
            yield [call if other == index else rng.choice(forms[other]) for other in range(len(forms))]


def mutate_value(value: Any, rng: random.Random) -> Any:
    if rng.random() < 0.15:
        return copy.deepcopy(rng.choice(ODD_VALUES))
    match value:
        case bool():
            return rng.choice([not value, int(value), float(value), str(value)])
        case int() | float():
            return rng.choice([value + 1, -value, float(value), int(value), bool(value), str(value), [value]])
        case str():
            respelled = [value.upper(), value.replace(" ", "_"), f" {value}.", value.replace("'", '"')]
            return rng.choice(respelled + [value + "s", value[:-1], value + "!", [value]])
        case list() if value:
            at = rng.randrange(len(value))
            changed = value[:at] + [mutate_value(value[at], rng)] + value[at + 1 :]
            return rng.choice([changed, changed, changed, value[::-1], value[1:], value + value[:1], tuple(value)])
        case dict() if value:
            key = rng.choice(list(value))
            changed_dict = value | {key: mutate_value(value[key], rng)}
            without = {k: v for k, v in value.items() if k != key}
            return rng.choice([changed_dict, changed_dict, without, value | {"extra": 1}])
    return value


def mutate(calls: list[Call], tools: list[Json], rng: random.Random) -> list[Call]:
    calls = copy.deepcopy(calls)
    call, tool = rng.choice(calls), rng.choice(tools)
    arguments = call["arguments"]
    match rng.randrange(16):
        case 0:
            call["name"] = rng.choice([tool["name"], call["name"].split(".")[-1], call["name"].upper()])
        case 1:
            calls.remove(call)
        case 2:
            calls.append(call)
        case 3:
            calls[0] = call
        case 4 | 5:
            rng.shuffle(calls)
        case 6:
            arguments[rng.choice([*tool["parameters"]["properties"], "extra"])] = rng.choice(ODD_VALUES)
        case 7 if arguments:
            del arguments[rng.choice(list(arguments))]
        case _ if arguments:
            key = rng.choice(list(arguments))
            arguments[key] = mutate_value(arguments[key], rng)
    return calls


def irrelevance_texts(tools: list[Json]) -> list[str]:
    name = tools[0]["name"]
    refusals = ["[]", " [ ] ", "", "No tool fits.", f"I would need {name}(x=1) for that.", f"[{name}(x=1", "[1]"]
    return refusals + [f"[{name}()]", f"[{name}(x=1)]", f"{name}(x=[1])", f"```\n[{name}(1)]\n```"]


def bools_as_ints(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: bools_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [bools_as_ints(item) for item in value]
    return int(value) if isinstance(value, bool) else value


def only_true_for_one(calls: list[Call], tools: list[Json], accepted: list[Json]) -> bool:
    """Would we pass these calls if, inside dicts and lists, true and 1 were one value?"""

    def inside(value: Any) -> Any:
        return bools_as_ints(value) if isinstance(value, dict | list) else value

    calls = [call | {"arguments": {k: inside(v) for k, v in call["arguments"].items()}} for call in calls]
    accepted = [
        {name: {k: [inside(v) for v in values] for k, values in options.items()} for name, options in entry.items()}
        for entry in accepted
    ]
    return calls_match(calls, [], tools, accepted)


def compare(text: str, tools: list[Json], accepted: list[Json], category: str, leaderboard: Leaderboard) -> str:
    calls = parse_calls(text)
    ours = calls is not None and calls_match(calls, [], tools, accepted)
    theirs = leaderboard.passes(text, tools, accepted, category)
    if category == "irrelevance" and lenient_refusal(text) != theirs:
        return "unexplained"
    if ours and accepted and toolrl_reward(True, calls, [], accepted)[1] != 3:  # a right call earns ToolRL's maximum
        return "unexplained"
    if ours == theirs:
        return "both pass" if ours else "both fail"
    if theirs and calls is None and category == "irrelevance":
        return "unparsed is no refusal"
    if theirs and calls and only_true_for_one(calls, tools, accepted):
        return "true is not 1"
    return "unexplained"


def read_rows(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def cases(data: Path, category: str, mutations: int, rng: random.Random) -> Iterator[tuple[str, Json, list[Json], str]]:
    """(kind, question, ground truth, output) for each case of one set."""
    rows = read_rows(data / f"BFCL_v4_{category}.json")
    if category == "irrelevance":
        for row in rows:
            for text in irrelevance_texts(row["function"]):
                yield "gold" if text == "[]" else "mutated", row, [], text
        return
    for row, answer in zip(rows, read_rows(data / "possible_answer" / f"BFCL_v4_{category}.json"), strict=True):
        accepted = answer["ground_truth"]
        golds = list(gold_answers(accepted, rng))
        for calls in golds:
            yield "gold", row, accepted, format_calls(calls)
        for _ in range(mutations):
            yield "mutated", row, accepted, format_calls(mutate(rng.choice(golds), row["function"], rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where bfcl-eval is installed")
    parser.add_argument("--mutations", type=int, default=50, help="per question")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data = args.folder / "bfcl_eval" / "data"
    if not data.is_dir():
        parser.error(f"bfcl-eval is missing: pip install --no-deps --target {args.folder} bfcl-eval==2026.3.23")

    rng = random.Random(args.seed)
    counts: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        leaderboard = Leaderboard(args.folder, scratch)
        for category in SETS:
            for kind, row, accepted, text in cases(data, category, args.mutations, rng):
                verdict = compare(text, row["function"], accepted, category, leaderboard)
                counts.setdefault(f"{category}, {kind}", Counter())[verdict] += 1
                if verdict == "unexplained":
                    print(f"{row['id']}: {text}")

    counts["all"] = sum(counts.values(), Counter())
    columns = ["both pass", "both fail", *DEPARTURES, "unexplained"]
    print("| set | cases | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 2) + "|")
    for name, count in counts.items():
        print(f"| {name} | {count.total():,} | " + " | ".join(f"{count[column]:,}" for column in columns) + " |")
    sys.exit(1 if counts["all"]["unexplained"] else 0)


if __name__ == "__main__":
    main()
