"""`trace --expect`: holds a chip's dumps against a graph's layers, and says why they differ.

`finding` and `names` say which tensor each dump is of. `forms`, `readings` and `matching` say how
the chip stored it. `check` goes through the layers. `subjects`, `fits` and `upstream` compute
layers under the mistakes that `checks/causes.py` tries.
"""
