"""Speed, memory and quality targets, each measured beside its baseline. See docs/benchmarks.md."""
