"""Scores of a reconstruction against a reference."""
