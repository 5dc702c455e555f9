"""Reads the settings, and puts together the workers, platforms and connections that they describe."""
