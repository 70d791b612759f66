"""Works around Wine 8, in every Python process of the rig."""

import _winapi
import socket
import sys

sys.modules["_wmi"] = None  # `platform` then asks the system in an older way, which Wine can answer
del _winapi.CopyFile2  # it lacks this, and pathlib and shutil can copy without it

for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):  # it rejects these
    vars(socket).pop(option, None)
