"""Compares a function's gradients with finite differences, and says how they differ."""
