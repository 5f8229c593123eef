"""The algorithms, one folder each. Every folder offers a `PLUGIN`, as an outside package would."""
