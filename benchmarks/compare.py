"""Checks and times our GEMM and every peer library's, on one Hopper GPU.

Each contender is checked against a float32 reference, then timed as a CUDA graph whose calls rotate
over enough weight copies to defeat the L2. Contenders take turns; the median counts. Repacking
weights and laying out scales are not timed.
"""

import argparse
import contextlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch

from paddle_qgemm.cli.measure import method

from .harness import jit, launch, ours, score, tables
from .harness.cases import FORMATS, Case, all_cases
from .harness.contender import PEER_ERROR_BOUND, Contender
from .harness.peers import PEERS
from .harness.plot import plot
from .harness.problem import Problem
from .harness.timing import Rotation, median_us


def measure(case: Case, contenders: list[Contender]) -> dict[str, Any]:
    p = Problem(case)
    reference, copies = p.reference, method.copies_to_defeat_l2(p.weight_bytes)
    rotations, errors, failed, kernels = {}, {}, {}, {}
    for contender in (each for each in contenders if each.enters(case)):
        name, is_peer = contender.name, contender in PEERS
        bound = PEER_ERROR_BOUND if is_peer else method.ERROR_BOUND[case.format]
        try:
            calls = [contender.build(p) for _ in range(copies)]
            if not is_peer:
                kernels[name] = ours.kernel_name(calls[0])
            errors[name] = round(calls[0].check(reference, bound), 5)
            rotations[name] = Rotation([call.run for call in calls])
        except Exception as failure:  # one refusing contender must not hide the others
            failed[name] = repr(failure)[:300]
    return {
        "case": str(case),
        "flop": p.flop,
        "bytes": p.moved_bytes,
        "us": median_us(rotations),
        "error": errors,
        "failed": failed,
        "kernel": kernels,
    }


def compile_cases(cases: list[Case]) -> None:
    for case in cases:
        problem = Problem(case)
        for peer in PEERS:
            if peer.name.startswith(("deepgemm", "humming")) and peer.enters(case):
                with contextlib.suppress(Exception):  # the measurement will meet and report it
                    peer.build(problem).run()
        del problem
        torch.cuda.empty_cache()


def group_by_shape(cases: list[Case]) -> list[list[Case]]:
    return [list(same) for _, same in itertools.groupby(cases, lambda c: (c.family, c.shape))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FORMATS), help=", ".join(FORMATS))
    parser.add_argument("--match", default="", help="only cases whose name holds this text")
    parser.add_argument(
        "--json", type=Path, default=Path("build/compare.json"), help="the plot goes beside it"
    )
    parser.add_argument("--batch-invariant", action="store_true", help="time that mode too")
    parser.add_argument("--no-peers", action="store_true", help="time only our kernels")
    parser.add_argument("--no-warm", action="store_true", help="the peers' caches are warm")
    launch.add_library_option(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    cases = [c for c in all_cases() if c.family in args.families and args.match in str(c)]
    if not cases:
        sys.exit(f"no case matches; they have names like '{all_cases()[0]}'")
    launch.our_library()  # a missing build fails here, before the peers spend minutes compiling
    args.json.parent.mkdir(parents=True, exist_ok=True)
    contenders = ([] if args.no_peers else PEERS) + ours.OURS
    contenders += map(ours.another_build, args.library)
    if args.batch_invariant:
        contenders.append(ours.BATCH_INVARIANT)
    if not (args.no_peers or args.no_warm):
        jit.warm_caches(compile_cases, group_by_shape(cases))

    torch.set_default_device("cuda")
    gpu, rows = torch.cuda.get_device_name(), []
    for case in cases:
        rows.append(row := measure(case, contenders))
        print(tables.progress(row), flush=True)
        args.json.write_text(json.dumps({"gpu": gpu, "rows": rows}, indent=1))
        torch.cuda.empty_cache()

    results = [score.Result.of(row) for row in rows]
    print("\n" + tables.sections(results, cases=False), flush=True)
    plot(gpu, results, args.json.with_suffix(".png"))
    if any(name.startswith("ours") for result in results for name in result.failed):
        sys.exit("our kernels failed in the cases listed above")


if __name__ == "__main__":
    main()
