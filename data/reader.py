"""Read a file of examples: tell each row's layout by its fields, translate it, check it, and complete it."""

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from . import call_layouts, question_layouts
from .demonstrations import complete
from .example import DataError, Example, Json
from .files import LeftOut, blame, read_rows, rows_beside
from .own_layout import objects, text, to_example

Layout = Callable[[Json], list[Json]]

# The first layout whose fields a row has is the row's.
LAYOUTS: list[tuple[set[str], Layout]] = [
    ({"qa", "table", "pre_text", "post_text"}, question_layouts.finqa),
    ({"context", "supporting_facts"}, question_layouts.hotpotqa),
    ({"paragraphs", "question_decomposition"}, question_layouts.musique),
    ({"golden_answers"}, question_layouts.flashrag),
    ({"prompt", "reward_model"}, question_layouts.verl),
    ({"Question", "Conversation_no", "Turn_no"}, question_layouts.qrecc),
    ({"Question", "History", "Rewrite"}, question_layouts.canard),
    ({"task_id", "input", "targets"}, question_layouts.mtrag),
]


def read(path: str, need_gold: bool = True, tools: list[Json] | None = None) -> list[Example]:
    """The examples of a file in any layout of docs/data.md.

    A run with its own reward does not need gold, and one with its own `tools` offers those in every row.
    """
    rows = read_rows(path)
    add_file_context(path, [row for _, row in rows], need_gold)
    examples: dict[str, Example] = {}
    left_out: Counter[str] = Counter()
    for number, (place, row) in enumerate(rows):
        try:
            with blame(place):
                named = row if row.get("id", "") != "" else row | {"id": number}
                for example in row_examples(named, need_gold, tools):
                    if examples.setdefault(example.id, example) is not example:
                        raise ValueError(f"the id {example.id!r} is taken by an earlier row")
        except LeftOut as reason:
            left_out[str(reason)] += 1
    reasons = "; ".join(f"{reason}: {count}" for reason, count in left_out.items())
    if not examples:
        raise DataError(f"{path}: every row was left out ({reasons})")
    if left_out:
        print(f"{path}: left out {left_out.total()} of {len(rows)} rows ({reasons})", file=sys.stderr)
    return list(examples.values())


def row_examples(row: Json, need_gold: bool, tools: list[Json] | None) -> list[Example]:
    used, layout = layout_of(row)
    translated = layout(row)
    examples = []
    for turn, fields in enumerate(translated):
        merged = {key: value for key, value in row.items() if key not in used}
        merged |= {key: value for key, value in fields.items() if value is not None}
        if "demonstration" in row:  # the user's own comes before a derived one
            merged["demonstration"] = row["demonstration"]
        example = to_example(merged | {"tools": tools} if tools else merged)
        if len(translated) > 1:
            example.id += f"/{turn}"
        if need_gold and example.calls is None and not example.answers:
            if "answers" in merged or "answer" in merged:
                raise LeftOut("empty answer")
            raise ValueError(
                "no gold: the row has no answer ('answer' or 'answers') and no 'calls'; give one, or a --reward"
            )
        complete(example)
        examples.append(example)
    return examples


def layout_of(row: Json) -> tuple[set[str], Layout]:
    """The row's layout, and the columns that it uses up. The others end in `Example.extra`."""
    for fields, layout in LAYOUTS:
        if fields <= row.keys():
            return fields, layout
    if is_benchmark_call(row):
        layout = call_layouts.acebench if isinstance(row["question"], str) else call_layouts.bfcl
        return {"function", "ground_truth"}, layout
    if "conversations" in row:
        return {"conversations", "system"}, call_layouts.toolace if is_toolace(row) else call_layouts.sharegpt
    if is_transcript(row):
        return set(), call_layouts.openai_chat
    if "question" in row and question_layouts.GSM8K_ANSWER.search(str(row.get("answer"))):
        return set(), question_layouts.gsm8k
    if "question" in row or "messages" in row:
        return set(), lambda row: [{}]  # our own layout
    if "problem" in row:
        return {"problem"}, question_layouts.competition_math
    if str(row.get("text")).startswith("|user|") or "query-id" in row:
        raise ValueError("these are MTRAG's retrieval files, which have no answers; use its generation tasks")
    if "text" in row or "contents" in row:
        raise ValueError("this is a corpus of passages, not a file of questions; give it to --corpus")
    if "ground_truth" in row:
        raise ValueError("this file has answers but no questions; give the file of questions instead")
    raise ValueError(f"no known layout has the fields {sorted(row.keys() - {'id'})!r:.200}; a row needs 'question'")


def is_benchmark_call(row: Json) -> bool:
    return "question" in row and isinstance(row.get("function"), list)


def is_toolace(row: Json) -> bool:
    return call_layouts.TOOLACE_TOOLS in str(row.get("system"))


def is_transcript(row: Json) -> bool:
    """Whether the gold lies in the messages themselves, as the assistant's turns."""
    if "messages" not in row or row.keys() & {"answer", "answers", "calls", "accepted"}:
        return False
    turns = objects(row["messages"], "messages")
    return bool(turns) and turns[-1]["role"] != "user"


def add_file_context(path: str, rows: list[Json], need_gold: bool) -> None:
    """Give rows what no single row can tell: what a benchmark keeps in files nearby, and whether it is about tools."""
    first = rows[0]
    if is_benchmark_call(first) and "ground_truth" not in first and "irrelevance" not in str(first.get("id")):
        add_possible_answers(path, rows, need_gold)
    if "task_id" in first and "targets" in first:
        add_mtrag_rewrites(path, rows)
    if any("tools" in row or is_toolace(row) for row in rows):
        for row in rows:  # in a file about tools, a chat without any is not a question to answer
            row.setdefault("tools", [])


def add_possible_answers(path: str, rows: list[Json], need_gold: bool) -> None:
    """BFCL and ACEBench keep their gold in a file of the same name, one folder down."""
    answer_file = f"possible_answer/{Path(path).name}"
    gold = column_by_id(rows_beside(path, answer_file), "id", "ground_truth")
    if need_gold and not gold:
        raise DataError(f"{path}: no gold: its answers belong in {answer_file}, beside it")
    for row in rows:
        if str(row.get("id")) in gold:
            row["ground_truth"] = gold[str(row["id"])]


def add_mtrag_rewrites(path: str, rows: list[Json]) -> None:
    domains = ("clapnq", "cloud", "fiqa", "govt")
    found = [row for name in domains for row in rows_beside(path, f"../retrieval_tasks/{name}/{name}_rewrite.jsonl")]
    rewrites = column_by_id(found, "_id", "text")
    if not rewrites:
        print(f"{path}: no rewrites were found in ../retrieval_tasks/", file=sys.stderr)
    for row in rows:
        row.setdefault("rewrite", str(rewrites.get(str(row.get("task_id")), "")).removeprefix("|user|:").strip())


def column_by_id(rows: list[tuple[str, Json]], id_field: str, column: str) -> Json:
    values: Json = {}
    for place, row in rows:
        with blame(place):
            key = text(row[id_field], id_field)
            if key in values:
                raise ValueError(f"the id {key!r} is taken by an earlier row")
            values[key] = row[column]
    return values


def read_predictions(path: str) -> dict[str, str]:
    """What a model wrote, by example id, from {"id", "output"} rows."""
    rows = read_rows(path)
    for place, row in rows:
        if not isinstance(row.get("output"), str):
            raise DataError(f"{place}: a prediction needs 'output', the text that the model wrote")
    return column_by_id(rows, "id", "output")
