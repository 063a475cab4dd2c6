"""The parts of the `otel` recorder. All but `settings` import the SDK."""
