"""Follows a cloud, and reports what changes in it. It may import every folder of this platform but `act`."""
