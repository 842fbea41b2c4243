"""Trained models on disk: ours and the papers' authors'."""
