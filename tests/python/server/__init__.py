"""Tests of `sluice serve`, over HTTP on loopback."""
