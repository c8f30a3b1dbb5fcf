"""From queued requests to batches on the device, and from hidden states to scores."""
