"""Turns headers and options into a frozen plan.

It checks given scales and offsets, but reads no tensor's values and starts no thread.
"""
