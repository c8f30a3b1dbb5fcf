"""Times the product from a Task's bytes to its result, beside plain transformers and the matmul floor."""
