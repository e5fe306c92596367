"""One folder for each GPU vendor, and the interfaces that those folders implement."""
