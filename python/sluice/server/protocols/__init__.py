"""The wire formats. Each reads a body into a `GenerateInput`, and writes `Delta`s as its reply."""
