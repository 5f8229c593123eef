"""Collecting experience: running a policy, building trajectories, and playing opponents."""
