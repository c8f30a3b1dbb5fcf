"""The decoder's operations: Triton kernels for CUDA, a few for x86, and plain PyTorch twins of all."""
