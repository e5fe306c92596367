"""The host's command-line programs: kmod, nvidia-smi, amd-smi and the like."""
