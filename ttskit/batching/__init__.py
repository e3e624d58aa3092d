"""From items to the device: plans, padding, loading and prefetching."""
