"""Dunnage: an event-driven placement control plane for fleets of VMs and pods."""
