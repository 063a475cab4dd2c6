"""The append-only files of a run: format, writer, reader, import and export."""
