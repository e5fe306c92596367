"""Offers proven devices through Dynamic Resource Allocation, and prepares their claims."""
