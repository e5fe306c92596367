"""The reasons of check results by which the agent chooses a repair, whatever the vendor."""

# Faults that loading a module or making a node puts right.
NODE_MISSING = "DeviceNodeMissing"
NODE_STALE = "DeviceNodeStale"
NODE_CLOSED = "DeviceNodePermissions"

# Faults that a reset puts right.
RECOVERABLE_XID = "RecoverableXID"
UNCORRECTABLE_ECC = "UncorrectableECC"  # AMD's RAS counters too
REMAP_PENDING = "RowRemapPending"  # or, before Ampere, a page that awaits retirement
WEDGED = "GPUWedged"  # the driver has given up on it
DRIVER_RESET = "DriverResetGPU"  # not a fault: the driver reset it unasked

# Faults that only a reboot may put right.
OFF_BUS = "OffBus"
FATAL_XID = "FatalXID"

# Faults that nothing puts right.
REMAP_FAILED = "RowRemapFailed"
BAD_PAGE_LIMIT = "TooManyBadPages"

# A fault that ends with the processes that use the GPU. A reset does not end it.
BAD_PAGE_IN_USE = "BadPageInUse"

# The GPU could not be checked, and the driver is why.
NOT_LOADED = "DriverNotLoaded"
NOT_READY = "DriverNotReady"
START_FAILED = "DriverStartFailed"
NO_COMPUTE = "ComputeUnsupported"
STALLED = "DriverStalled"
UNRESPONSIVE = "DriverUnresponsive"
MISMATCH = "VersionMismatch"
WRONG_VERSION = "WrongDriverVersion"
CUDA_INIT_FAILED = "CUDAInitFailed"
FABRIC = "FabricNotReady"
KFD_LOCKED = "KFDLocked"
NO_PEER_MEMORY = "PeerMemoryMissing"

# The GPU is ready to be partitioned, and has no partitions.
VACANT = "MIGEnabled"

# Given by the agent, and by no vendor.
PROCESSES_LEFT_BEHIND = "ProcessesLeftBehind"
CHECK_FAILED = "CheckFailed"
CHECK_NOT_RUN = "CheckNotRun"
QUARANTINED = "Quarantined"
DRAINED = "Drained"
