"""Where pickles written by 0.1.0 look for this class."""

from ..storage.shards import Shard

__all__ = ["Shard"]
