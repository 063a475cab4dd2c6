"""One rank: orders its attempts and splits their time into categories."""
