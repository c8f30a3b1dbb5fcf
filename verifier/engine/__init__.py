"""Token ids in, scores out. Importing this package or its interface does not import torch."""
