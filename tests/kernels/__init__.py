"""Kernels whose verdicts are known."""
