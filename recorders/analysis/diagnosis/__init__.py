"""All ranks: compares them to say what broke, where and why."""
