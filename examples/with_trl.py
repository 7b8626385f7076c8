"""One of our rewards in another trainer: ToolRL's partial credit for calls, in TRL's GRPOTrainer.

    pip install trl
    python -m examples.with_trl HuggingFaceTB/SmolLM2-135M-Instruct

rewards.py is the only file of ours that this needs, so the two can be copied to a project of your own.
"""

import sys
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rewards

SYSTEM = "Reply as <reason>...</reason><tool>[name(parameter=value)]</tool>.\nTools: weather(city), time(city)"
GOLD = {"Is it raining in Riga?": '[weather(city="Riga")]', "What time is it in Lima?": '[time(city="Lima")]'}


def toolrl(completions: list[list[dict[str, str]]], gold: list[str], **_: Any) -> list[float]:
    """TRL passes the completions, and each other column of the dataset under its name."""
    scores = []
    for completion, gold_text in zip(completions, gold, strict=True):
        blocks = rewards.parse_reasoned_call(completion[0]["content"])
        calls = rewards.parse_calls(blocks[1]) if blocks else None
        scores.append(sum(rewards.toolrl_reward(blocks is not None, calls, rewards.parse_calls(gold_text) or [])))
    return scores


def main(model: str) -> None:
    rows = [
        {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}], "gold": gold}
        for question, gold in GOLD.items()
    ]
    config = GRPOConfig(
        output_dir="runs/trl",
        max_steps=1,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=64,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    GRPOTrainer(model=model, reward_funcs=toolrl, args=config, train_dataset=Dataset.from_list(rows)).train()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m examples.with_trl MODEL")
    main(sys.argv[1])
