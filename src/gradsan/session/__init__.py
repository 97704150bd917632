"""Runs a watch: wires the probe to the rules, and decides what is watched closely and what becomes of a finding."""
