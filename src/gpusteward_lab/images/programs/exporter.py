"""Stand-ins for the metrics exporters: `exporter.py nvidia|amd`. They keep their GPUs open.

It is a file of its own in its image, and uses only the standard library.
"""

import ctypes
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

# A privileged container has the host's devices. In the lab those are here, not in /dev.
_HOST_DEVICES = Path("/run/gpusim/dev")
_POD_RESOURCES = "/var/lib/kubelet/pod-resources/kubelet.sock"


def _nvidia() -> tuple[int, int]:
    """Open the GPUs as dcgm-exporter does. Return the port, and the number of GPUs."""
    _require_files(_variable("DCGM_EXPORTER_COLLECTORS"))
    if os.environ.get("DCGM_EXPORTER_KUBERNETES") == "true":
        _require_files(_POD_RESOURCES)
    # NVML creates the nodes that a privileged container lacks.
    for folder in (_HOST_DEVICES, Path("/driver-root/dev")):
        for node in folder.glob("nvidia*"):
            if not os.path.lexists(f"/dev/{node.name}"):
                Path("/dev", node.name).symlink_to(node)
    nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    if status := nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        sys.exit(f"NVML answers with error {status}")
    for node in Path("/dev").glob("nvidia[0-9]*"):
        os.open(node, os.O_RDWR)
    return int(_variable("DCGM_EXPORTER_LISTEN").rpartition(":")[2]), count.value


def _amd() -> tuple[int, int]:
    """Open the GPUs as AMD's exporter does. Return the port, and the number of GPUs."""
    _variable("DS_NODE_NAME")
    _require_files(_POD_RESOURCES, "/var/lib/amd-metrics-exporter")
    os.open(_HOST_DEVICES / "kfd", os.O_RDWR)
    renders = Path("/run/gpusim/sys/bus/pci/drivers/amdgpu").glob("*:*/drm/renderD*")
    held = [os.open(_HOST_DEVICES / "dri" / render.name, os.O_RDWR) for render in renders]
    return int(os.environ.get("METRICS_EXPORTER_PORT", "5000")), len(held)


def _variable(name: str) -> str:
    return os.environ.get(name) or sys.exit(f"{name} is not set")


def _require_files(*paths: str) -> None:
    for path in paths:
        if not os.path.exists(path):
            sys.exit(f"{path} is missing")


def main(vendor: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    port, gpus = {"nvidia": _nvidia, "amd": _amd}[vendor]()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path in ("/health", "/metrics") else 404)
            self.end_headers()
            self.wfile.write(f"lab_gpus {gpus}\n".encode())

    print(f"Watching {gpus} GPUs, on port {port}", flush=True)
    HTTPServer(("", port), Handler).serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
