"""A small typed layer over the MLIR bindings, in which a kernel reads like its formula."""
