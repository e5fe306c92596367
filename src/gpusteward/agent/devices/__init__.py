"""Offers proven devices through the device plugin, and gives containers access to them."""
