"""The ensemble member that learns from every held sample: partition trees with an exact SVM in each leaf.

Every split and every leaf's kernel is a function of the held samples and of arrival counts alone. The trees
are only a cache of that function. They can be rebuilt at any time, which reuses each result whose samples are
unchanged. An erasure, a rollback and loading therefore share one code path, and recompute only what the
change affects. Start reading at `member.py`.
"""
