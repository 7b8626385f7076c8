"""Readers for published layouts, and the generators of the built-in tasks."""
