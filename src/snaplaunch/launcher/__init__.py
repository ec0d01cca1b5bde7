"""Turn a request into a plan, and write the plan's run folders.

Imports go from here to `reuse`, then to `programs`, and then to `sources`.
"""
