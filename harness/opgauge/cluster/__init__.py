"""Tasks on Dask workers. Kernels still run in our own subprocesses, since Dask can't end a hang."""
