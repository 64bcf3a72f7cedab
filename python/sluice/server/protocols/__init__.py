"""The wire formats. Each reads a body into a `Request`, and writes `Delta`s as its reply."""
