"""Benchmarks beside the peers that are installed, and the demo."""
