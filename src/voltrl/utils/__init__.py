"""What every layer may use: errors, imports, trust, reading files, memory and devices."""
