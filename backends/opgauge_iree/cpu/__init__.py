"""The CPU target: a task is a thread, and its lanes are a few vector registers."""
