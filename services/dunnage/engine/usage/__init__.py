"""Totals and indexes over the workloads and reservations, which the state updates with every change.

This package may import `model`.
"""
