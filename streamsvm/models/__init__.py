"""River estimators built on the core. Start reading at `base.py`."""
