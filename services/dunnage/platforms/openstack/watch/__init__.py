"""Follows a cloud, and reports what changes in it."""
