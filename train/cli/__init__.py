"""The commands that simulate, train and score."""
