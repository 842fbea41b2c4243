"""Simulation, PyTorch models and training."""
