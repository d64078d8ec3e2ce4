"""The device functions that the families share."""
