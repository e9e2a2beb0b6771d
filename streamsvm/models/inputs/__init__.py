"""Mappings between users' labels and ids and the core's class codes and arrival numbers.

Pickles store the path `streamsvm.models.inputs.ids.Arrival`, so this package must keep its name.
"""
