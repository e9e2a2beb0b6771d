"""The compiled steps of metric learning, in float32, which is precise enough for a noisy gradient."""
