"""BoxDiff (Xie et al., 2023), and two methods built from its components.

`apply.py` has the table of methods, and `losses.py` has the loss terms and explains how to add one.
"""
