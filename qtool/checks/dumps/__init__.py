"""`trace --expect`: holds a chip's dumps against a graph's layers, and says why they differ.

`sources`, `names` and `finding` say which tensor each dump is of. `forms`, `readings` and
`matching` say how the chip stored it. `check` goes through the layers, and `judging` compares each.
`subjects`, `fits`, `arena` and `upstream` serve the search for causes in `checks/causes.py`.
"""
