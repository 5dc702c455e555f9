"""What planners remember between passes. It only spares work: a plan is always that of a fresh planner."""
