"""The forecaster: a linear component for the series, and a self-tuning SVR for its residuals."""
