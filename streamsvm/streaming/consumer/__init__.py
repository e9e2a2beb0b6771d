"""A checkpointed processor of ordered messages, independent of the Kafka client."""
