"""Tiny random checkpoints in the published layouts, written without PyTorch."""
