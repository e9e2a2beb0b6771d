"""The self-tuning anomaly detector. `estimator` has the public class, and `backend` the algorithm."""
