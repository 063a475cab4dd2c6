"""Gets events off the training thread: ring, pump, recorder threads and watchdog."""
