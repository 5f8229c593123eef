"""One `BatchedEnv` for each outside library, and in `common` what they share."""
