"""The GPU targets, Vulkan and CUDA: a task is a team of threads in a workgroup, and its lanes are those threads."""
