"""The stored format and its tensors' names. docs/folders.md specifies both."""
