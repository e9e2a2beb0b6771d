"""The SVMs in the leaves of a partition tree, which share one sample store and keep no kernel cache."""
