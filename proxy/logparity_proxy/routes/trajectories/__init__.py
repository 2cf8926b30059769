"""The routes under /trajectories: those of `agents`, which are turns, and those of `trainers`."""
