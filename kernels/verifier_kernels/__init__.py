"""The decoder's operations: Triton kernels for CUDA, and their plain PyTorch twins for everything else."""
