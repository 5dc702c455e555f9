"""Kubernetes: `translate` and `picture` are pure, and only `credentials` and `api` touch the SDK."""
