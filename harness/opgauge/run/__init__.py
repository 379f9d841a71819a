"""Workers, scheduling and results."""

DEFAULT_TIMEOUT = 30.0  # seconds for one case
