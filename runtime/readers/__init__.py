"""From bytes to readouts."""
