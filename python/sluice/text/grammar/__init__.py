"""Constraints on an answer, enforced with a mask for each token.

Only `compiler` and the modules that it uses import llguidance.
"""
