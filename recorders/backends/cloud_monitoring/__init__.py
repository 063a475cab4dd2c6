"""The machinery of the `gcp` recorder.

`client` loads Google's SDK, and so do `discovery` and `writer`: only `export` imports those.
"""
