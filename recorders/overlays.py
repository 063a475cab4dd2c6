"""Lays one JSON-like value over another, by TorchX's rules."""

from recorders.config.overlay import DELETE, OverlayError, apply_overlay, replace

__all__ = ["DELETE", "OverlayError", "apply_overlay", "replace"]
