"""The benchmark: ours, plain transformers and the matmul floor, in one run."""
