"""The process that runs workers, and its HTTP server."""
