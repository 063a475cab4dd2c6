"""The errors a user can meet. Each message names the cause and the fix."""


class RecordersError(Exception):
    """Base of every error this library raises on purpose. The command line prints it plainly."""


class ConfigError(RecordersError, ValueError):
    """The configuration cannot be used. Raised by `initialize()`, never later."""


class JournalError(RecordersError):
    """A run directory, a journal or a file to import cannot be read or written."""
