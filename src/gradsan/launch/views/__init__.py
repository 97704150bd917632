"""Gives each rerun of `gradsan fix` a private view of the files: an overlay, or else a scratch copy.

`mirror` and `renames` run inside the program, with the standard library alone. The rest runs in the supervisor.
"""
