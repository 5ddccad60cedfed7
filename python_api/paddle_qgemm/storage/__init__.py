"""The stored format and its tensors' names. docs/convert.md specifies both."""
