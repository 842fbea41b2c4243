"""The scanner side."""
