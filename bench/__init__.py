"""Benchmarks against other trainers and samplers. docs/performance.md has the commands and the results."""
