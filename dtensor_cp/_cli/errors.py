"""The failures that end a command without a traceback of the launching process."""


class UserError(Exception):
    """Something that the user can put right. The message is one line, and names the cure."""


class RankError(Exception):
    """A rank raised or died. The message holds its traceback, if it left one."""
