"""What is kept of an exception."""

from recorders.capture.exception_details import describe


def test_secrets_are_masked_in_the_message_the_traceback_and_the_chain(monkeypatch):
    secret = "s3cr3t-v4lue"
    monkeypatch.setenv("DATA_TOKEN", secret)
    error = ValueError(f"{secret} was refused")
    error.__cause__ = OSError("cannot read https://me:hunter2@example.com/a")
    details = describe(error)
    assert details["message"] == "*** was refused"
    assert details["chain"][0]["message"] == "cannot read https://***@example.com/a"
    assert secret not in details["traceback"] and "hunter2" not in details["traceback"]
