"""Device drivers and vendor libraries, as a process calls them: with registers and memory."""
