"""Runs the PTX that Triton's compiler emits, on host memory, with a NumPy lane for each thread.

It checks bounds and alignment itself. An `Observer` adds the rest: the tests' simulator looks for
races, and `ncf-bench cost` counts instructions and bytes.
"""
