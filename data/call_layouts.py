"""Published function-calling layouts. Each function turns one row into rows of our own layout."""

import ast
import json
import re

from .example import Json
from .files import LeftOut
from .own_layout import decoded, message, objects, tool

SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
TOOLACE_TOOLS = "Here is a list of functions in JSON format that you can invoke:"


def bfcl(row: Json) -> list[Json]:
    category = re.sub(r"_[\d-]+$", "", str(row["id"]))
    if len(row["question"]) != 1 or "java" in category:
        raise ValueError("only BFCL's single-turn Python sets are supported")
    gold = [] if "irrelevance" in category else row.get("ground_truth")
    return [{"messages": row["question"][0], "tools": row["function"], "accepted": gold, "category": category}]


def acebench(row: Json) -> list[Json]:
    """The dialogue is one string, in which "system:" is the assistant. A repeated call has a suffix: f_1, f_2."""
    parts = re.split(r"^(user|system):", row["question"], flags=re.MULTILINE)
    messages = [{"role": "system", "content": row[key]} for key in ("time", "profile") if row.get(key)]
    for speaker, said in zip(parts[1::2], parts[2::2], strict=True):
        messages.append({"role": "user" if speaker == "user" else "assistant", "content": said.strip()})
    converted = {"messages": messages, "tools": row["function"], "category": re.sub(r"[_\d]+$", "", str(row["id"]))}
    if "ground_truth" in row:
        names = {function["name"] for function in row["function"]}
        converted["calls"] = [
            {"name": name if name in names else re.sub(r"_\d+$", "", name), "arguments": arguments}
            for name, arguments in row["ground_truth"].items()
        ]
    return [converted]


def openai_chat(row: Json) -> list[Json]:
    """A whole conversation gives an example for each assistant turn that calls tools or replies to the user.

    A reply in words means "no call" where the file offers tools, and is the answer to give where it does not.
    """
    turns, tools = objects(row["messages"], "messages"), objects(row.get("tools"), "tools")
    if any(turn.get("function_call") for turn in turns):
        raise ValueError("'function_call' is OpenAI's retired layout; use 'tools' and 'tool_calls'")
    if "tools" in row and not tools and not any(turn.get("tool_calls") for turn in turns):
        raise LeftOut("no list of tools")
    history = [message(turn) for turn in turns]
    replies: dict[int, list[Json]] = {}  # where a user's turn or a tool's result is -> the assistant's turns after it
    asked = None
    for index, turn in enumerate(turns):
        if history[index]["role"] == "user":
            asked = index
        elif turn["role"] == "assistant" and asked is not None:
            replies.setdefault(asked, []).append(turn)
    examples = []
    for asked, reply in replies.items():
        calls = [call for turn in reply for call in turn.get("tool_calls") or []]
        if calls or turns[asked]["role"] == "user":
            gold = {"calls": calls} if calls or tools else {"answers": [message(reply[-1])["content"]]}
            examples.append(gold | {"messages": history[: asked + 1], "dialogue": row.get("dialogue", row["id"])})
    if not examples:
        raise ValueError("no gold: no assistant turn follows a user's")
    return [example | {"tools": tools} for example in examples]


def sharegpt(row: Json) -> list[Json]:
    """Calls are turns of their own (LLaMA-Factory, Glaive), or <tool_call> blocks in a reply (Hermes)."""
    turns: list[Json] = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    for turn in objects(row["conversations"], "conversations"):
        if turn["from"] == "function_call":
            calls = decoded(turn["value"])
            turns.append({"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]})
        elif turn["from"] == "gpt" and "<tool_call>" in turn["value"]:
            blocks = [block.rpartition("</tool_call>")[0] for block in turn["value"].split("<tool_call>")[1:]]
            turns.append({"role": "assistant", "tool_calls": [json.loads(block) for block in blocks]})
        else:
            turns.append({"role": SPEAKERS.get(turn["from"], turn["from"]), "content": turn["value"]})
    return openai_chat(row | {"messages": turns})


def toolace(row: Json) -> list[Json]:
    """The tools are listed inside the system prompt, and a call is a reply such as [Market Trends(country="us")]."""
    listing = row["system"].partition(TOOLACE_TOOLS)[2].strip()
    try:
        tools = [tool(item) for item in json.JSONDecoder().raw_decode(listing)[0]]
    except json.JSONDecodeError:
        raise LeftOut("no list of tools") from None
    turns = []
    for turn in row["conversations"]:
        said = turn["value"].strip()
        if turn["from"] == "assistant" and said.startswith("[") and said.endswith("]"):
            turns.append({"role": "assistant", "tool_calls": toolace_calls(said, [item["name"] for item in tools])})
        else:
            turns.append({"role": turn["from"], "content": said})
    return openai_chat(row | {"messages": turns, "tools": tools})


def toolace_calls(said: str, names: list[str]) -> list[Json]:
    """Names may hold spaces and keys may be keywords, so each call is rewritten as a literal: (name, key, value, ...).

    >>> toolace_calls('[Get Time (UTC)(from="a=b", exact=true)]', ["Get Time (UTC)"])
    [{'name': 'Get Time (UTC)', 'arguments': {'from': 'a=b', 'exact': True}}]
    """
    pattern = (
        rf" *(?P<name>{'|'.join(map(re.escape, names))})\("
        r"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""  # strings pass through untouched
        r"""|(?<=[(,])(?P<key>[^"'=,()]+)=|\b(?:true|false|null)\b"""
    )

    def as_literal(match: re.Match[str]) -> str:
        if match["name"]:
            return f"({match['name']!r},"
        if match["key"]:
            return f"{match['key'].strip()!r},"
        return {"true": "True", "false": "False", "null": "None"}.get(match[0], match[0])

    try:
        calls = json.loads(json.dumps(ast.literal_eval(re.sub(pattern, as_literal, said))))  # tuples become lists
        return [{"name": name, "arguments": dict(zip(rest[::2], rest[1::2], strict=True))} for name, *rest in calls]
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise LeftOut("a reply that is not a list of calls to the tools offered") from None
