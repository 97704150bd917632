"""Start the real interpreter on the real program, attach to it, and merge what its processes find.

`boot/`, `hook`, `attach`, `crashes` and `sink` run inside the program, with the standard library and torch alone.
The rest runs in the supervisor. `rerun/` and `views/` serve `gradsan fix`.
"""
