"""Tests of consumer processes against a Kafka broker."""
