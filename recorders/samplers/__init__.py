"""Samplers: plugins that read the state of the host and its accelerators while a job runs."""
