"""Requests to disks."""
