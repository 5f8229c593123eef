"""Errors, imports, trust, files, memory and devices. Only `devices` and `machine` import torch."""
