"""The files that a host shows in /sys, /proc, /dev and /usr, as a function of its state."""
