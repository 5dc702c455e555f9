"""Carries decisions out in a cloud: live migrations and overcommit ratios.

It may import every folder of this platform but `watch`.
"""
