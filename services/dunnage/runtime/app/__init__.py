"""The process that runs workers, and its HTTP server. It may import every other folder of `runtime`."""
