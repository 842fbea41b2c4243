"""The steps of the reconstruction chain, which chain files call gadgets."""
