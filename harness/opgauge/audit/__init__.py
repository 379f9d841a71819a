"""Tests the specs themselves, with kernels that they must fail and kernels that they must pass."""
