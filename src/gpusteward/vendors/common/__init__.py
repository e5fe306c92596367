"""Code that several vendors share."""
