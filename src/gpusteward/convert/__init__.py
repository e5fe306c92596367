"""What the vendors' converters share, to turn another operator's settings into ours. No I/O.

A vendor's `Converter` reads the `Inputs` field by field into a `Draft`, and marks each `Field`
with an `Outcome`, from which the report is made.
"""
