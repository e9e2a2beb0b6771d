"""Tests of prequential evaluation, model comparison, and the consumer without a broker."""
