"""Random moving volumes with flow, for training. They hold no anatomy, so a model cannot learn to expect any."""
