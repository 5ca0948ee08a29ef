"""Internal. The admin listener, which serves the control API, the console, health checks and metrics."""
