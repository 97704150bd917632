"""Reads autograd's live graph without disturbing it."""
