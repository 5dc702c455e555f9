"""What planners remember between passes. It only spares work, and never changes a plan's actions."""
