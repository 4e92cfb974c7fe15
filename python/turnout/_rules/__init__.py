"""The rules for arguments that every framework's functions share."""
