"""Each paper's comparison with its baselines and ablations: `python -m experiments PAPER`."""
