"""The output formats. Each writes its files into a folder."""
