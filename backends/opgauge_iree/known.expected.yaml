# The IREE kernels fail no case of any suite. An entry here must be something that no float32 kernel can do.
format: 1
failures: []
