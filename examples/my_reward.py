"""Your own reward, in place of the outcome reward of any method.

    python train.py --method grpo --tools examples/my_tools.py --data examples/shop.jsonl \
        --reward examples/my_reward.py:score

Return a number, or a dict of named parts, which are added up and logged one by one.
"""

from data import Example
from episode import Episode


def score(example: Example, episode: Episode) -> dict[str, float]:
    wanted = example.extra["wanted"]  # a column of shop.jsonl that the trainer does not know
    basket = episode.state.items  # this episode's Basket, from my_tools.py
    needless_calls = max(0, len(episode.tool_results) - 2 * len(wanted))  # an item takes one price and one add
    return {
        "basket": 0.5 * (basket == wanted),
        "total": 0.5 * episode.correct,  # the task has already compared the answer with the gold
        "waste": -0.05 * needless_calls,
    }
