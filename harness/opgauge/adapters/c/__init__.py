"""Kernels in C, or in any language with C's calling convention, as a backend. A YAML mapping describes them."""
