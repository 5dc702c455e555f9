"""Carries decisions out in a cloud: live migrations and overcommit ratios."""
