"""Kubernetes: `translate` and `picture` are pure, and only `api` and `access` need the extra's packages."""
