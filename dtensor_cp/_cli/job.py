"""What the launcher hands to a command's work."""

from dtensor_cp._launch.job import Job, usable_cores

__all__ = ["Job", "usable_cores"]
