"""The benchmarks of text-to-image pipelines."""
