"""Your own method: RLOO (arXiv:2402.14740), which scores each episode against the mean of the others in its group.

    python train.py --method examples/my_method.py --task eapo

A method is a `credit` function. It gets groups that are played and graded, and gives every sampled token an
advantage. This one names no task, so it runs on any.
"""

import torch

from episode import Group
from run import Method, Run


def credit(run: Run, groups: list[Group]) -> None:
    """A_i = R_i - the mean of R_j over j != i."""
    for group in groups:
        for episode in group:
            gaps = [episode.reward - other.reward for other in group if other is not episode]
            advantage = sum(gaps) / len(gaps)  # exactly 0 in a tied group, which is then skipped
            episode.spread("advantages", torch.full((episode.sampled_tokens,), advantage))


def check(run: Run) -> None:
    if run.settings.group < 2:
        raise ValueError("RLOO leaves one episode out, so --group must be at least 2")


METHOD = Method(credit, check=check)
