"""The built-in tasks, checked from their text alone: no test reads the generators' tables."""

import hashlib
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

import pytest

from data.builtin import calls, dialogues, questions

TASKS = [calls, questions, dialogues]
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.__name__)


@cache
def dataset(task):
    return task.generate()


def examples(task, *categories):
    both = dataset(task).train + dataset(task).held_out
    chosen = [e for e in both if not categories or e.category in categories]
    assert chosen
    return chosen


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def share(flags):
    flags = list(flags)
    return sum(flags) / len(flags)


@cache
def index(task):
    postings = defaultdict(set)
    for passage in dataset(task).corpus:
        for word in words(passage.text):
            postings[word].add(passage)
    return postings


def best_passage(task, query):
    """The only passage that has every word of the query that the corpus has: the strict winner by word overlap."""
    [passage] = set.intersection(*(index(task)[word] for word in words(query) if word in index(task)))
    return passage


# Every task


def test_a_seed_repeats_in_another_process():
    code = (
        "import hashlib; from data.builtin import calls, questions, dialogues\n"
        "print(hashlib.md5(repr([t.generate(3, 200, 50) for t in (calls, questions, dialogues)]).encode()).hexdigest())"
    )
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    there = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], env=environment)
    assert there.decode().strip() == hashlib.md5(repr([t.generate(3, 200, 50) for t in TASKS]).encode()).hexdigest()


@each_task
def test_sizes_seeds_and_ids(task):
    assert (len(dataset(task).train), len(dataset(task).held_out)) == (8000, 2000 if task is questions else 1000)
    assert len({e.id for e in examples(task)}) == len(examples(task))
    assert task.generate(1, 20, 0).train != task.generate(2, 20, 0).train
    assert task.generate(train=0).held_out == dataset(task).held_out


@each_task
def test_no_held_out_question_is_trained_on(task):
    for key in (lambda e: e.rewrite or e.question, lambda e: str(e.messages)):
        assert not set(map(key, dataset(task).train)) & set(map(key, dataset(task).held_out))


@each_task
def test_a_prefix_is_a_fair_sample(task):
    for split in (dataset(task).train, dataset(task).held_out):
        for category, count in Counter(e.category for e in split).items():
            assert share(e.category == category for e in split[:300]) == pytest.approx(count / len(split), abs=0.08)


# Function calling


def gold_arguments(split):
    return [(e, call, name, value) for e in split for call in e.calls for name, value in call["arguments"].items()]


def test_gold_calls_fit_an_offered_schema():
    for example in examples(calls):
        schemas = {tool["name"]: tool["parameters"] for tool in example.tools}
        assert len(schemas) == len(example.tools) in (2, 3)
        for call in example.calls:
            schema = schemas[call["name"]]
            assert set(schema["required"]) <= set(call["arguments"])
            for name, value in call["arguments"].items():
                parameter = schema["properties"][name]
                assert type(value) is {"string": str, "integer": int}[parameter["type"]]
                assert value in parameter.get("enum", [value])
                assert value != parameter.get("default")


def test_gold_values_follow_from_the_request():
    spoken = {
        "city": lambda value: re.fullmatch(r"(\w+), [A-Z]{2}", value)[1],
        "date": lambda value: "{0:%B} {0.day}, {0.year}".format(datetime.strptime(value, "%Y-%m-%d")),
        "time": lambda value: datetime.strptime(value, "%H:%M").strftime("%I %p").lstrip("0").lower(),
        "duration": lambda value: f"{value / 60:g} hours",
        "weight": lambda value: f"{value / 1000:g} kg",
        "size": {"small": "(tiny|little)", "large": "(big|huge)"}.get,
    }
    for example, _, name, value in gold_arguments(examples(calls)):
        assert re.search(rf" {spoken.get(name, str)(value)}\b", example.question)


def test_annotations_cover_each_parameter_and_terse_reasoning_half_of_them():
    constraints, conversions = [], []
    for example, terse in zip(dataset(calls).train, calls.generate(terse=True).train, strict=True):
        assert replace(terse, reasoning=example.reasoning) == example
        assert "(" not in example.reasoning and "=" not in example.reasoning
        gold = [(i, name) for i, call in enumerate(example.calls) for name in call["arguments"]]
        assert [(note.call, note.parameter) for note in example.annotations] == gold
        for note in example.annotations:
            call = example.calls[note.call]
            value = call["arguments"][note.parameter]
            said = terse.reasoning.split(f"I need {call['name']}.")[1].split("I need")[0]
            constraints.append(f" {note.parameter} is " in said)
            assert note.specification not in example.reasoning
            if note.modification:
                conversions.append(f"becomes {value}." in said)
                assert str(value) in note.modification
            else:
                assert f" {value}" in example.question
    assert [share(constraints), share(conversions)] == pytest.approx([0.5, 0.5], abs=0.03)


def test_terse_reasoning_names_only_the_tools_that_are_called():
    for example in calls.generate(terse=True).train:
        named = re.findall(r"I need ([^.]+)", example.reasoning)
        assert named == ([call["name"] for call in example.calls] or ["another tool"])


def test_the_mix_of_requests_gives_nothing_away():
    train = dataset(calls).train
    assert share(len(e.calls) == 0 for e in train) == pytest.approx(0.12, abs=0.02)
    assert share(len(e.calls) == 2 for e in train) == pytest.approx(0.12, abs=0.02)
    single = [e for e in train if len(e.calls) == 1 and len(e.tools) == 2]
    assert share(e.tools[0]["name"] == e.calls[0]["name"] for e in single) == pytest.approx(0.5, abs=0.04)


def test_a_declined_request_is_for_a_tool_that_is_not_offered():
    tool_for = {e.question: e.calls[0]["name"] for e in examples(calls) if len(e.calls) == 1}
    declined = [e for e in examples(calls) if not e.calls and e.question in tool_for]
    assert len(declined) > 500
    assert all(tool_for[e.question] != tool["name"] for e in declined for tool in e.tools)


def test_held_out_tools_calls_numbers_and_dates_are_new():
    train, held_out = dataset(calls).train, dataset(calls).held_out
    seen_tools = {tool["name"] for e in train for tool in e.tools}
    for example in held_out:
        assert {tool["name"] in seen_tools for tool in example.tools} == {example.category == "seen_tools"}
    assert not {str(call) for e in train for call in e.calls} & {str(call) for e in held_out for call in e.calls}
    taught = {value for *_, value in gold_arguments(train)}
    for _, _, name, value in gold_arguments(e for e in held_out if e.category == "seen_tools"):
        assert (value in taught) == (name not in ("amount", "number", "date"))


# Questions and dialogues


@pytest.mark.parametrize("task", [questions, dialogues])
def test_queries_or_rewrites_find_the_gold_passages_and_demonstrations_answer_rightly(task):
    corpus = dataset(task).corpus
    assert len({passage.id for passage in corpus}) == len(corpus)
    assert all(len(passage.text.split()) <= 10 for passage in corpus)
    for example in examples(task):
        if example.category == "known_fact" and not example.gold_passages:
            continue  # the corpus is wrong, which has a test of its own
        *tool_steps, last = example.demonstration
        assert [last.answer] == example.answers
        if searches := [step for step in tool_steps if step.search]:
            found = [best_passage(task, example.rewrite or step.search) for step in searches]
            assert [passage.id for passage in found] == example.gold_passages
            assert [passage.text for passage in found] == [step.context for step in searches]
            assert found[-1].text.endswith(f" {last.answer}.")
            assert found[0].title in str(example.messages)
            assert len(found) == 1 or found[0].text.endswith(f" {found[1].title}.")


@pytest.mark.parametrize("task", [questions, dialogues])
def test_held_out_entities_are_new(task):
    def entities(split):
        return {id.split("-")[0] for e in split if e.category != "known_fact" for id in e.gold_passages}

    assert entities(dataset(task).held_out)
    assert not entities(dataset(task).train) & entities(dataset(task).held_out)


def test_sums_are_right():
    for example in examples(questions, "easy_sum", "hard_sum"):
        a, operator, b = re.search(r"(\d+) ([+*]) (\d+)", example.question).groups()
        assert example.answers == [str({"+": int.__add__, "*": int.__mul__}[operator](int(a), int(b)))]
        assert example.grader == "math"
        assert {len(a), len(b)} <= ({1} if example.category == "easy_sum" else {3})
        for step in example.demonstration[:-1]:
            assert step.python == f"print({a} {operator} {b})" and example.answers[0] in step.context


def test_tools_are_demonstrated_always_when_needed_and_mostly_otherwise():
    assert all(len(e.demonstration) == 2 for e in examples(questions, "hard_sum", "corpus_fact"))
    assert all(len(e.demonstration) == 3 for e in examples(questions, "two_hop"))
    capitals = examples(questions, "known_fact")
    for optional in (
        examples(questions, "easy_sum"),
        [e for e in capitals if e.gold_passages],
        [e for e in capitals if not e.gold_passages],  # so the warm start does not give away where search misleads
    ):
        assert share(len(e.demonstration) == 2 for e in optional) == pytest.approx(0.7, abs=0.05)


def test_search_misleads_on_some_capitals_and_a_demonstration_believes_it():
    misleads = {}
    for example in examples(questions, "known_fact"):
        country = example.question.split()[-1].strip("?.")
        found = best_passage(questions, f"capital {country}").text
        misleads[country] = example.answers[0] not in found
        assert misleads[country] == (not example.gold_passages)
        *searches, last = example.demonstration
        assert found.endswith(f" {last.answer}.") if searches else [last.answer] == example.answers
    assert (len(misleads), sum(misleads.values())) == (30, 12)


def test_held_out_easy_items_were_taught():
    def items(split):
        easy = [e for e in split if e.category in ("easy_sum", "known_fact")]
        return {re.search(r"(\d \+ \d|\w+)[?.]$", e.question)[1] for e in easy}

    assert len(items(dataset(questions).train)) == 9 + 30
    assert items(dataset(questions).held_out) <= items(dataset(questions).train)


def test_each_turn_continues_the_one_before():
    turns = {(e.dialogue, len(e.messages)): e for e in examples(dialogues)}
    assert {e.category for e in turns.values()} == {"first", "pronoun", "ellipsis", "new_topic"}
    assert {length for _, length in turns} == {1, 3, 5, 7}
    for (dialogue, length), example in turns.items():
        subject = best_passage(dialogues, example.rewrite).title
        assert (example.category == "first") == (length == 1)
        assert (example.question == example.rewrite) == (example.category in ("first", "new_topic"))
        if length == 1:
            continue
        before = turns[dialogue, length - 2]
        subject_before = best_passage(dialogues, before.rewrite).title
        assert example.messages[:-2] == before.messages and before.answers[0] in example.messages[-2]["content"]
        if example.category == "pronoun":
            assert subject not in example.question and subject in (subject_before, before.answers[0])
        if example.category == "ellipsis":
            assert example.question == f"And {subject}?"
            assert example.rewrite == before.rewrite.replace(subject_before, subject)


def test_few_follow_ups_are_demonstrated_with_their_rewrite():
    assert all(e.demonstration[0].search in (e.question, e.rewrite) for e in examples(dialogues))
    follow_ups = examples(dialogues, "pronoun", "ellipsis")
    assert share(e.demonstration[0].search == e.rewrite for e in follow_ups) == pytest.approx(0.2, abs=0.03)


def test_most_pronoun_turns_share_no_word_with_their_passage():
    terse = [
        not words(e.question) & words(best_passage(dialogues, e.rewrite).text) for e in examples(dialogues, "pronoun")
    ]
    assert share(terse) == pytest.approx(0.75, abs=0.03)
