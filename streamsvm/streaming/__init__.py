"""Test-then-train evaluation and its applications: the Kafka consumer, monitoring and model comparison."""
