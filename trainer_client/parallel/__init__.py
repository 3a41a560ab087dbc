"""Several replicas of a model within one trainer."""
