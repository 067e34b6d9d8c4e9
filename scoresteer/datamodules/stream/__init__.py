"""The endless, resumable stream: the order of samples, batches, and the processes that load them."""
