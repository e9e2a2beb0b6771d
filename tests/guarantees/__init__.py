"""Tests of the guarantees that every model gives: atomic calls, complete erasure and bounded resource use."""
