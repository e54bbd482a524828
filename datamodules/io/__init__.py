"""Bytes from a disk or an object store, with retries that outlast an outage."""
