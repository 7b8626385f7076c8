"""The built-in tasks, all generated from a seed: `calls` (R2IF), `questions` (EAPO, CARL) and `dialogues` (ChatR1).

Each module has `generate(seed, train, held_out) -> Dataset`. Examples are drawn at random, so any prefix of a split
is a fair sample, and no held-out question occurs in training. Texts are short and regular on purpose: a
million-parameter model has to learn them in minutes.
"""
