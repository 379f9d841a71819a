"""Hand-written IREE dispatches for every built-in operation.

kernels/   each operation's arithmetic, once, and how a call becomes launches
ir/        a small typed layer over the MLIR bindings, and the abstract `Task` that kernels are written for
cpu/       what a target adds: its lanes, its schedules, its special instructions, its device
"""
