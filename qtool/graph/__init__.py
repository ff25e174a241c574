"""Graphs of integer operators: a neutral form, a reader for each format, and one executor.

`model.py` is the graph, `tflite.py` reads one, `operators/` has a record for each operator,
`step.py` is a layer that is ready to run, and `trace.py` runs the steps.
"""
