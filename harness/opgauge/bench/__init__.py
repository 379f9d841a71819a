"""Timing side by side, and history through asv."""
