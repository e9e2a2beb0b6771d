"""The stages that convert a source to rows: lines, cells, type inference, the schema, records and rows.

A *record* is a dict of parsed values by column name. A *row* is a record split into features, target and
keyword arguments. The *head* is the first lines or rows of a source, which are buffered for inference.
"""
