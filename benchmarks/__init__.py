"""Runs recorders beside its peers. Every target is a ratio within one run."""

import os

# Google's libraries read these when they are imported.
os.environ.update(
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    OMP_NUM_THREADS="1",
)
