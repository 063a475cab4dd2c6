"""Many runs: what they cost together, and which hosts are to blame."""
