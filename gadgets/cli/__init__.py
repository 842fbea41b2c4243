"""The commands that serve and send scans."""
