"""Distortion statistics, bounds and guards: plain NumPy, with no I/O."""
