"""One adapter to the environment contract for each outside library."""
