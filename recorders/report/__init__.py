"""Presents a summary: terminal, HTML and trace."""
