"""Collecting in other processes, on this machine or under Ray."""
