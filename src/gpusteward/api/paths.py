"""Part of the public API."""

# Under the host's root. It holds an empty file for each vendor whose driver is ready.
DRIVER_READY_FOLDER = "/run/gpusteward/driver-ready"
# A link for each vendor, to the folder of its driver's libraries.
DRIVER_LIBRARIES_FOLDER = "/run/gpusteward/driver-libraries"
SHARING_FOLDER = "/run/gpusteward/mps"
