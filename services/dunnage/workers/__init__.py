"""One module per worker. The rules are in the engine and the plumbing in the runtime."""
