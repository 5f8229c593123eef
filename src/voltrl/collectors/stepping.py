"""Moved."""

from voltrl.collectors.direct import DirectCollector

make_collector = DirectCollector
