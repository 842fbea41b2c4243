"""The MRD server."""
