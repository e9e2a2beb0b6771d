"""Upgrades of stored data from each released format to the current one, as functions on plain values."""
