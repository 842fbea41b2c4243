"""Corrections of the phase differences between encodings."""
