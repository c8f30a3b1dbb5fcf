"""Kernels for an x86 CPU. They are Python functions that LLVM compiles, as Triton's are for a GPU."""
