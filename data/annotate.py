"""Have a stronger model write R2IF's reasoning and annotations, as the paper does, in place of the rule-made ones.

    python -m data.annotate FILE --url URL --model NAME --out FILE

Each row is appended to the output as soon as it is done, and the same command goes on from there after a failure.
"""

import argparse
import json
import os
import sys
import time
import urllib.error
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from .example import Example
from .files import blame
from .own_layout import annotation, objects, to_line
from .reader import read

PROMPT = """Here are a dialogue, the tools on offer, and the correct calls. No calls means that no tool fits.

{task}

Reply with one JSON object and nothing else:
{{"reasoning": "...",
 "annotations": [{{"call": 0, "parameter": "...", "specification": "...", "modification": "..."}}]}}

reasoning: under 80 words, written before the calls are made. Say which tool fits, or why none does; then, for each
parameter, what it requires and how the user's words become its value. Do not write the calls out.
annotations: one for each argument of each call. "call" counts from 0. "specification" is one sentence on what the
schema requires. "modification" is one sentence on how the user's words were changed, or null if they were not."""
RETRY_WAITS = (1, 5, 20)  # seconds
TIMEOUT = 300


def ask(url: str, model: str, prompt: str) -> str:
    """One chat completion. A server that is busy or out of reach is tried again; a refusal is final."""
    endpoint = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]}).encode()
    request = urllib.request.Request(endpoint, body, {"Content-Type": "application/json"})
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    for wait in (0, *RETRY_WAITS):
        time.sleep(wait)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response, blame(f"the reply from {endpoint}"):
                return json.load(response)["choices"][0]["message"]["content"] or ""
        except (OSError, HTTPException) as error:
            failure = f"{endpoint}: {error}"
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429:
                break
    raise OSError(f"{failure}; finished rows are kept, and the same command goes on from them")


def with_reply(example: Example, reply: str) -> Example:
    """The example with the model's reasoning and annotations, which must cover the gold's parameters exactly."""
    with blame(f"example {example.id}"):
        reply = reply.rpartition("</think>")[2]
        written = json.loads(reply[reply.find("{") : reply.rfind("}") + 1])  # models like to add a code fence
        calls = example.calls or []
        annotations = [annotation(item, calls) for item in objects(written.get("annotations"), "annotations")]
        wanted = [(index, name) for index, call in enumerate(calls) for name in call["arguments"]]
        if sorted((note.call, note.parameter) for note in annotations) != sorted(wanted):
            raise ValueError("the reply does not have one annotation per parameter")
        if not written["reasoning"].strip():
            raise ValueError("the reply has no reasoning")
        return replace(example, reasoning=written["reasoning"].strip(), annotations=annotations)


def finished_ids(out: Path, examples: list[Example]) -> set[str]:
    """The rows that an earlier run wrote. A line that it was killed in the middle of is removed."""
    whole, _, torn = (out.read_bytes() if out.exists() else b"").rpartition(b"\n")
    lines = whole.split(b"\n") if whole else []
    messages = {example.id: example.messages for example in examples}
    with blame(f"{out} is not an earlier output for this file"):
        rows = [json.loads(line) for line in lines]
        if any(messages.get(row["id"]) != row["messages"] for row in rows) or not b'{"id": "'.startswith(torn[:8]):
            raise ValueError("it holds other rows")
    if torn:
        os.truncate(out, out.stat().st_size - len(torn))
    return {row["id"] for row in rows}


def annotate(path: str, url: str, model: str, out: Path) -> None:
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--url must start with http:// or https://, not {url!r}")
    examples = read(path)
    if any(example.calls is None for example in examples):
        raise ValueError(f"{path}: only rows with gold calls can be annotated")
    if out.resolve() == Path(path).resolve():
        raise ValueError("--out must be another file than the input")
    done = finished_ids(out, examples)
    unusable = 0
    with out.open("a", encoding="utf-8") as file:
        for example in tqdm([example for example in examples if example.id not in done], disable=None):
            task = {"dialogue": example.messages, "tools": example.tools, "calls": example.calls}
            reply = ask(url, model, PROMPT.format(task=json.dumps(task, ensure_ascii=False)))
            try:
                print(to_line(with_reply(example, reply)), file=file, flush=True)
            except ValueError as error:
                unusable += 1
                tqdm.write(str(error), file=sys.stderr)
    if unusable:
        raise ValueError(f"{unusable} replies were unusable and are not in {out}; the same command asks for them again")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m data.annotate", description="Write R2IF's annotations by model.")
    parser.add_argument("file", help="a function-calling file in any known layout")
    parser.add_argument("--url", required=True, help="an OpenAI-compatible base URL; the key is $OPENAI_API_KEY")
    parser.add_argument("--model", required=True, help="the model's name on that server")
    parser.add_argument("--out", required=True, type=Path, help="the JSON Lines file to write, or to go on with")
    args = parser.parse_args(argv)
    try:
        annotate(args.file, args.url, args.model, args.out)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
