"""A checkpoint of a mixture whose experts see enough rows to make up for one another."""

import numpy as np
from checkpoints import BF16, EXPERTS, read, write_source

from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.storage.samples import Origin, Writer
from support.mixture import Mixture

GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj.weight", f"{EXPERTS}.down_proj.weight"


class BusyMixture:
    """A source and its samples. The last expert is idle."""

    def __init__(self, folder):
        rng = np.random.default_rng(0)
        self.mixture = mixture = Mixture(rng, count=7)
        self.source, self.samples = self.write(folder / "source"), folder / "samples"
        (x, ids, weights), self.unseen = (mixture.batch(rng, among=6) for _ in range(2))
        self.seen = x.astype(BF16).astype(np.float32), ids, weights
        first, writer = mixture.experts[0].gate_up, Writer(self.samples)
        writer.introduce(EXPERTS, Origin((7, *first.shape), first[:8], "swiglu"))
        writer.add(EXPERTS, {"x": x.astype(BF16), "ids": ids, "weights": weights})
        writer.flush()
        self.options = "--format", "w4a16", "--calibration", self.samples

    def write(self, folder, last_gain=1):
        tensors = {}
        for index, expert in enumerate(self.mixture.experts):
            matrices = *np.split(expert.gate_up, 2), expert.down * (last_gain if index == 5 else 1)
            for role, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                tensors[f"{EXPERTS}.{index}.{role}_proj.weight"] = matrix
        return write_source(folder, tensors)

    def error(self, folder, batch):
        weights = read(folder)[0]
        return self.mixture.error(list(map(Expert, weights[GATE_UP], weights[DOWN])), batch)
