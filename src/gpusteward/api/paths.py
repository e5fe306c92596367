"""The folders, under a host's root, through which the agent and the operands talk."""

# Has an empty file for each vendor whose driver is ready.
DRIVER_READY_FOLDER = "/run/gpusteward/driver-ready"
# Has a link for each vendor, to the folder of its driver's libraries.
DRIVER_LIBRARIES_FOLDER = "/run/gpusteward/driver-libraries"
# Has what the agent asks of the MPS operand, and the pipes of that operand's daemons.
SHARING_FOLDER = "/run/gpusteward/mps"
