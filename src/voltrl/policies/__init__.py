"""The policy: normalisers, encoders, memory and action heads; and loading one from a file."""
