"""A seeded fuzzer of the public functions: python -m tests.fuzz --help.

calls.py draws a call, memory.py draws its operands' memory layouts, reference/ computes the
expected results, and check.py runs the call and compares.
"""
