"""Start the real interpreter on the real program, attach to it, and merge what its processes find.

`boot/`, `hook`, `attach`, `crashes`, `sink` and `trace_writer` run inside the program, with the standard library and
torch alone. The rest runs in the supervisor. `private_runs`, `rerun/` and `views/` serve `fix` and `compare`.
"""
