"""The extensions that ship."""
