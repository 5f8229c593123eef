# metrics.csv alone, which is always written.
kind: csv
