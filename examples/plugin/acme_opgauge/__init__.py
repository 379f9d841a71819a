"""An example plugin: a backend, an operation and an input distribution."""
