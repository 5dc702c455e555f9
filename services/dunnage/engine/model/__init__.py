"""Answers questions about single records, such as what a workload is charged or which nodes it selects.

This package may import no other part of the engine.
"""
