"""The scanner side: chain files, the MRD server and the Gadgetron stage."""
