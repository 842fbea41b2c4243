"""From simulated and recorded scans to training examples."""
