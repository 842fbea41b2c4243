"""Scores of a reconstruction against a reference, and trials of a protocol on a fully sampled scan."""
