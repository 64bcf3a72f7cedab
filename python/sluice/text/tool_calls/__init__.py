"""Tool calls: the formats that models write them in, and parsers that stream them as JSON."""
