"""Where events are kept: the ring, the journal's files, and their writer and reader."""
