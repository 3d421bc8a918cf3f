"""Waits for application and kernel locks."""
