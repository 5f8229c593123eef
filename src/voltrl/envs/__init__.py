"""The environment contract, and one adapter per outside library."""
