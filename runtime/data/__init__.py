"""The records that steps hand on, and the conventions that they follow."""
