"""Cases for a machine that opgauge can't reach, and the verdict on the outputs that come back from it."""
