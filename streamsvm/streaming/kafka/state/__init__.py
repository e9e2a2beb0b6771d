"""State stores for partition tasks, and their producers."""
