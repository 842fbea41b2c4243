"""From phases to velocities, vessels and flow numbers."""
