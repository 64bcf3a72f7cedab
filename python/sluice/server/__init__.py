"""The HTTP server. Only `sluice serve` imports it, since its packages are slow to load.

A protocol reads a body into a `Request`, `prepare` turns that into the engine's requests, a `Job`
turns the engine's tokens into `Delta`s, and the protocol's `Writer` puts those on the wire.
"""
