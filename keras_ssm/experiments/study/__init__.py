"""The tuning study: how far the rate of each optimizer may be off, on five small workloads."""
