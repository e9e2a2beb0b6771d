"""Tests that calls are atomic under real signals. The tests run this package's scripts in child processes."""
