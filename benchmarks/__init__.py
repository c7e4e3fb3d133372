"""The workloads that the performance goals are stated on: `python -m benchmarks --help`."""
