"""Our own layout, in and out: a row whose keys are the fields of `Example`.

Every published layout is first translated into this one, so each field is checked here and nowhere else.
"""

import hashlib
import json
import re
from dataclasses import fields
from decimal import Decimal
from typing import Any

from .example import Annotation, Example, Json, Passage, Step
from .files import check_limits

COLUMNS = {field.name for field in fields(Example)} | {"question", "answer"}
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
NUMBER = re.compile(r"[-+]?(\d+/\d+|(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+)%?")
LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|infty|cdot|times|circ|left|begin|text)(?![A-Za-z])|\w\^[\w{]")


def to_example(row: Json) -> Example:
    if "messages" in row:
        messages = [message(item) for item in objects(row["messages"], "messages")]
    else:
        messages = [{"role": "user", "content": text(row["question"], "question")}]
    if not messages or messages[-1]["role"] != "user":
        raise ValueError("'messages' must end with the user's question")
    if not messages[-1]["content"].strip():
        raise ValueError("the question is empty")

    answer = row.get("answer", "")  # wrapped in a list, so that "[1, 2]" is an interval and not JSON
    answers = strings(row.get("answers", answer if isinstance(answer, list) else [answer]), "answer")
    grader = row.get("grader") or default_grader(row, answers)
    if grader not in ("qa", "math"):
        raise ValueError(f'\'grader\' must be "qa" or "math", not {grader!r:.40}')

    tools = [tool(item) for item in objects(row.get("tools"), "tools")]
    accepted = objects(row["accepted"], "accepted") if row.get("accepted", "") != "" else None
    calls = [call(item) for item in objects(row["calls"], "calls")] if row.get("calls", "") != "" else None
    if accepted is not None:
        shortest = [accepted_call(name, options, tools) for gold in accepted for name, options in gold.items()]
        calls = calls or shortest
    for gold in calls or []:
        schema_of(gold["name"], tools)

    return Example(
        id=text(row["id"], "id"),
        messages=messages,
        category=text(row.get("category", ""), "category"),
        dialogue=text(row.get("dialogue", ""), "dialogue"),
        tools=tools,
        calls=calls,
        accepted=accepted,
        reasoning=text(row.get("reasoning", ""), "reasoning"),
        annotations=[annotation(item, calls or []) for item in objects(row.get("annotations"), "annotations")],
        answers=answers,
        grader="math" if grader == "math" else "qa",
        rewrite=text(row.get("rewrite", ""), "rewrite"),
        passages=[passage(item) for item in objects(row.get("passages"), "passages")],
        gold_passages=strings(row.get("gold_passages", []), "gold_passages"),
        demonstration=[step(item) for item in objects(row.get("demonstration"), "demonstration")],
        extra=other_columns(row),
    )


def default_grader(row: Json, answers: list[str]) -> str:
    """Maths for LaTeX, whose signs the QA grader would drop, and for numbers, unless they are to be looked up."""
    looked_up = row.get("rewrite") or row.get("passages")
    numeric = answers and all(map(NUMBER.fullmatch, answers))
    return "math" if any(map(LATEX.search, answers)) or (numeric and not looked_up) else "qa"


def to_line(example: Example) -> str:
    """One line of JSON that reads back as the same example. Empty fields are left out."""

    def filled(record: Any) -> Json | str:
        if not isinstance(record, (Example, Step, Annotation, Passage)):
            return str(record)  # a date, say, from a parquet column
        kept_empty = ("calls", "accepted", "call", "text")
        return {key: value for key, value in vars(record).items() if value or (key in kept_empty and value is not None)}

    return json.dumps(example, default=filled, ensure_ascii=False)


def other_columns(row: Json) -> Json:
    extra = {key: value for key, value in row.items() if key not in COLUMNS}
    if "extra" in row:
        extra |= row["extra"] if isinstance(row["extra"], dict) else {"extra": row["extra"]}
    return extra


def text(value: Any, name: str) -> str:
    """A string as it is, or a number written out.

    >>> text(2.5e-07, "answer")
    '0.00000025'
    """
    if isinstance(value, str):
        return value
    if type(value) in (int, float, Decimal) and (number := Decimal(str(value))).is_finite():
        return format(number, "f")
    raise ValueError(f"'{name}' must be text or a number, not {value!r:.40}")


def decoded(value: Any) -> Any:
    """Tables and some data sets keep a list or an object as JSON inside a string."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = json.loads(value)
        check_limits(value)
    return value


def strings(value: Any, name: str) -> list[str]:
    """The distinct, non-empty strings of a list, or of a single value."""
    value = decoded(value)
    items = [text(item, name).strip() for item in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(filter(None, items)))


def objects(value: Any, name: str) -> list[Json]:
    if value is None or value == "":
        return []
    value = decoded(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f"'{name}' must be a list of objects, not {value!r:.40}")
    return value


def message(item: Json) -> dict[str, str]:
    """An OpenAI chat message as plain text. Calls are written as BFCL writes them, and results come from the user."""
    content = "" if item.get("content") is None else item["content"]
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    content = text(content, "content")
    if item["role"] == "tool":
        return {"role": "user", "content": f"Tool result: {content}"}
    if item["role"] not in ROLES:
        raise ValueError(f"unknown role {item['role']!r:.40}; use system, user, assistant or tool")
    if item.get("tool_calls"):
        content = f"{content}\n{write_calls([call(made) for made in item['tool_calls']])}".strip()
    return {"role": ROLES[item["role"]], "content": content}


def write_calls(calls: list[Json]) -> str:
    """Calls as text for a dialogue's history. What a model is trained to write comes from rewards.format_calls.

    >>> write_calls([{"name": "f", "arguments": {"a": 1, "b": "x"}}])
    "[f(a=1, b='x')]"
    """
    written = []
    for made in calls:
        arguments = ", ".join(f"{name}={value!r}" for name, value in made["arguments"].items())
        written.append(f"{made['name']}({arguments})")
    return f"[{', '.join(written)}]"


def tool(item: Json) -> Json:
    item = item.get("function") or item
    parameters = decoded(item.get("parameters") or item.get("arguments") or {"type": "object", "properties": {}})
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise ValueError(f"the parameters of the tool {item['name']!r} must be a JSON schema")
    description = text(item.get("description") or "", "description")
    return {"name": text(item["name"], "name"), "description": description, "parameters": parameters}


def schema_of(name: str, tools: list[Json]) -> Json:
    for offered in tools:
        if offered["name"] == name:
            return offered["parameters"]
    raise ValueError(f"the gold calls {name!r}, which is not among the tools offered")


def call(item: Json) -> Json:
    item = item.get("function") or item
    arguments = decoded(item.get("arguments") or {})
    if not isinstance(arguments, dict) or item.keys() & {"args", "parameters"}:
        raise ValueError(f"the call to {item['name']!r} needs an object under 'arguments'")
    return {"name": text(item["name"], "name"), "arguments": arguments}


def accepted_call(name: str, options: Json, tools: list[Json]) -> Json:
    """The shortest call that BFCL's gold accepts. "" marks what may be left out; a dict has options per key."""

    def choose(options: Json, required: list[str]) -> Json:
        if not all(isinstance(values, list) for values in options.values()):
            raise ValueError(f"BFCL's gold for {name!r} must list the accepted values of each parameter")
        needed = {key: values for key, values in options.items() if "" not in values or key in required}
        return {key: next((value for value in values if value != ""), "") for key, values in needed.items()}

    def concrete(value: Any) -> Any:
        if isinstance(value, list):
            return [choose(item, []) if isinstance(item, dict) else item for item in value]
        return choose(value, []) if isinstance(value, dict) else value

    chosen = choose(options, schema_of(name, tools).get("required") or [])
    return {"name": name, "arguments": {key: concrete(value) for key, value in chosen.items()}}


def annotation(item: Json, calls: list[Json]) -> Annotation:
    index, parameter = item.get("call", 0), item["parameter"]
    if type(index) is not int or not 0 <= index < len(calls) or parameter not in calls[index]["arguments"]:
        raise ValueError(f"an annotation is for {parameter!r} of call {index!r}, which the gold does not have")
    notes = {key: text(value, key) for key, value in item.items() if value and key not in ("call", "parameter")}
    return Annotation(index, parameter, **notes)


def step(item: Json) -> Step:
    given: Json = {
        key: [call(made) for made in objects(value, key)] if key == "calls" else text(value, key)
        for key, value in item.items()
        if value not in (None, "")
    }
    if len(given.keys() & {"search", "python", "calls", "answer"}) != 1:
        raise ValueError("each step of a demonstration needs exactly one of search, python, calls and answer")
    return Step(**given)


def passage(item: Json) -> Passage:
    """A passage without an id is named by its content, so that it has the same id in every row and file."""
    title, body = text(item.get("title") or "", "title"), text(item["text"], "text")
    if item.get("id") not in (None, ""):
        return Passage(text(item["id"], "id"), title, body)
    digest = hashlib.sha256("".join(body.split()).encode()).hexdigest()
    return Passage(f"{title}#{digest[:12]}", title, body)
