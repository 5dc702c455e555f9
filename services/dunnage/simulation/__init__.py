"""Traces run through the engine on a virtual clock."""
