"""Simulated scans. Needs no PyTorch."""
