"""The HTTP server. Only `sluice serve` imports it, since its packages are slow to load.

A protocol reads a body into a `GenerateInput`, which the `InputProcessor` turns into the engine's
requests. An `AsyncRequest` gathers their `Delta`s, and the protocol's `Writer` sends those.
"""
