"""Kubernetes objects in Dunnage's terms. A function raises `ValueError` for what it cannot express."""
