"""The private NATS and Redis servers that `up`, `demo` and the tests start."""
