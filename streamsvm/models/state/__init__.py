"""An estimator's learned state, its backend, its snapshots, and the transactions that protect it.

Start reading at `transaction.py`, which states the atomicity rules.
"""
