"""Times ortlab on a language model in bfloat16, as it loads, against ortlab on the same job in float32.

python -m benchmarks.half
"""

import statistics

import ortlab
from benchmarks import jobs
from benchmarks.speed import turn

if __name__ == "__main__":
    sides = [(ortlab.wrap(model), batch) for model, batch in map(jobs.build, ("chat_as_loaded", "chat"))]
    low, middle, high = statistics.quantiles([turn(*sides[0]) / turn(*sides[1]) for _ in range(7)], n=4)
    half, full = (ortlab.plans(model).summary.stash_bytes for model, _ in sides)
    print(f"time {middle:.2f} ({low:.2f}–{high:.2f}), stash {half / full:.2f}")
    print(f"{ortlab.report(sides[0][0]).flops_share:.1%} of FLOPs in ORT")
