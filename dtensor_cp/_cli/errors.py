"""The failures that end a command without a traceback of the launching process."""

from dtensor_cp.testing._launch.errors import RankError

__all__ = ["RankError", "UserError"]


class UserError(Exception):
    """Something that the user can put right. The message is one line, and names the cure."""
