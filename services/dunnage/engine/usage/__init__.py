"""Totals and indexes over the workloads and reservations, which the state keeps up with every change."""
