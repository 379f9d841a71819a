"""Kernels that know nothing of opgauge, as backends: Python files, PyTorch functions and shared libraries."""
