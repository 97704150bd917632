import os

# A fault inside gradsan must fail the test, not switch a part off.
os.environ["GRADSAN_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
