"""A training step's time, for pserver and its peers. docs/performance.md gives the method."""
