"""A small mixture, whose tokens recur as words do, in more kinds than one expert can fit."""

import numpy as np

from paddle_qgemm.calibration.expert import Expert


class Mixture:
    hidden = inner = 128
    top_k = 4

    def __init__(self, rng, count=6, kinds=300):
        def matrix(n, k):
            return rng.normal(0, k**-0.5, (n, k)).astype(np.float32)

        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        self.experts = [Expert(*(matrix(*shape) for shape in shapes)) for _ in range(count)]
        self.shape, self.kinds = (count, *shapes[1]), rng.normal(size=(kinds, self.hidden))

    def batch(self, rng, tokens=8192, noise=0.02, among=None):
        """Return x, and the ids and weights of its routing among the first experts."""
        x = rng.choice(self.kinds, tokens) + rng.normal(0, noise, (tokens, self.hidden))
        ids = rng.random((tokens, among or len(self.experts))).argsort()[:, : self.top_k]
        weights = rng.uniform(0.2, 0.3, ids.shape)
        return x.astype(np.float32), ids.astype(np.int32), weights.astype(np.float32)

    def error(self, experts, batch):
        """That of the whole block's output, with these experts in the place of its own."""
        x, ids, weights = batch
        got, wanted = (
            sum(f(x) * (weights * (ids == e)).sum(axis=1, keepdims=True) for e, f in enumerate(own))
            for own in (experts, self.experts)
        )
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
