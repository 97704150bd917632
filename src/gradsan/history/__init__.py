"""Bounded records of what the program did. They know no rule, and keep no tensor or node alive."""
