"""From samples to images."""
