"""Your own tools: a function, and a class that gives each episode a state of its own.

    python train.py --method grpo --tools examples/my_tools.py --data examples/shop.jsonl

The type hints and docstrings become the schemas that the model sees. An exception goes back to it as text.
"""

PRICES = {"tea": 3, "milk": 2, "rice": 4, "jam": 5, "soap": 6, "honey": 9}


def price(item: str) -> int:
    """Look up what one of an item costs.

    Args:
        item: The item's name, in lower case.
    """
    return PRICES[item]


class Basket:
    def __init__(self) -> None:
        self.items: dict[str, int] = {}

    def add(self, item: str, count: int = 1) -> dict[str, int]:
        """Put items in the basket, and show what it then holds."""
        if item not in PRICES or count < 1:
            raise ValueError(f"give a count of at least 1, and one of: {', '.join(PRICES)}")
        self.items[item] = self.items.get(item, 0) + count
        return self.items
