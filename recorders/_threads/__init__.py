"""What every background thread of the library is built from."""

#: The name of every thread of the library begins with this.
THREAD_PREFIX = "recorders-"
