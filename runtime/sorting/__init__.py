"""From readouts to frames."""
