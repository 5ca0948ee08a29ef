"""Internal. The proxy: listeners, the pipeline, the dialer and the three handlings. Start at `pipeline`."""
