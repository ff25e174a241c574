"""Finds the layer of a quantized model that loses the accuracy of its float model.

`pairs.py` finds each layer in the float model, `trials.py` runs that with one layer changed, and
`reasons.py` says why a layer harms. A `Runner` of `runner.py` runs the models of one format.
"""
