"""Keeps what finished runs came to. Whatever goes wrong here changes only the speed."""
