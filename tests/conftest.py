import os

from projects import project, stored_report  # noqa: F401

# A fault inside gradsan must fail the test, not switch a part off.
os.environ["GRADSAN_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
