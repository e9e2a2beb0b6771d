"""The Kafka consumer: its clients, its partition tasks and its main loop."""
