"""Strategies and loops: the one place that knows Lightning's private names."""
