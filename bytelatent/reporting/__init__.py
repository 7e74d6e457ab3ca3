"""Reading a run's results."""
