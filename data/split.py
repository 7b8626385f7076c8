"""Keep evaluation honest: no question, and no dialogue, on both sides of a split."""

import random
import sys

from .example import DataError, Example


def question_key(example: Example) -> tuple[str, ...]:
    """All that the user has said, without case or spacing: "why?" is another question in another dialogue."""
    return tuple("".join(turn["content"].casefold().split()) for turn in example.messages if turn["role"] == "user")


def related_groups(examples: list[Example]) -> list[list[int]]:
    """The indices of the examples, grouped wherever a chain of shared questions and dialogues links them."""
    parent = list(range(len(examples)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    first_with: dict[str | tuple[str, ...], int] = {}
    for index, example in enumerate(examples):
        question = question_key(example)
        for key in (question, example.dialogue or question[:1]):  # an unnamed dialogue is known by its opening
            parent[root(index)] = root(first_with.setdefault(key, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(examples)):
        groups.setdefault(root(index), []).append(index)
    return list(groups.values())


def hold_out(examples: list[Example], size: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Split into (train, held-out), holding out at most `size` examples and a fifth of them, but at least one."""
    groups = related_groups(examples)
    if len(groups) < 2:
        raise DataError("nothing can be held out: the data is a single question or dialogue; give --eval-data")
    limit = max(1, min(size, len(examples) // 5))
    random.Random(seed).shuffle(groups)
    held: list[int] = []
    for group in groups:
        if len(held) + len(group) <= limit:
            held += group
    smallest = min(groups, key=len)
    held = sorted(held or smallest)
    if len(held) > limit:
        print(f"left out {len(held) - limit} rows of the held-out dialogue, to hold out {limit}", file=sys.stderr)
    barred = set(held)
    train = [example for index, example in enumerate(examples) if index not in barred]
    return train, [examples[index] for index in held[:limit]]


def drop_seen(held_out: list[Example], train: list[Example]) -> list[Example]:
    """The evaluation examples whose question does not occur in training."""
    seen = {question_key(example) for example in train}
    unseen = [example for example in held_out if question_key(example) not in seen]
    if dropped := len(held_out) - len(unseen):
        print(f"dropped {dropped} of {len(held_out)} evaluation rows: their question is in training", file=sys.stderr)
    return unseen
