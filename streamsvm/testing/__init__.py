"""Test support: a mock Kafka broker on the loopback interface."""
