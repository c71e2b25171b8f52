"""Speed, scale and memory: `python -m benchmarks`. docs/performance.md gives the method and the figures."""
