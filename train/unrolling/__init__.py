"""What every unrolled method is built from: the forward model, loops, examples and losses."""
