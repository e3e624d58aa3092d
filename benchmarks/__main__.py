"""Run the benchmarks, each in a process of its own, and print one table.

python -m benchmarks              # all of them
python -m benchmarks epoch plan   # bench_epoch.py and bench_plan.py
"""

import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import PARTS, Result, is_optional, measure


def number(value, unit):
    if value is None:
        return ""
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 100 else f"{value:.3g} {unit}".strip()


def row(result):
    name = f"{result.name} ({result.note})" if result.note else result.name
    if result.ours is None:
        return f"| {name} | | | | | not measured |"
    figure, unit, ratio = result.ours, result.unit, ""
    if result.judged == "speedup":
        figure, unit = result.peer / result.ours, "× faster"
    elif result.judged == "cost":
        figure, unit = result.ours / result.peer, "× the peer's"
    if result.judged != "value":
        ratio = number(figure, unit)
    target = verdict = ""
    if result.at_least is not None:
        target, verdict = f"≥ {number(result.at_least, unit)}", figure >= result.at_least
    if result.at_most is not None:
        target, verdict = f"≤ {number(result.at_most, unit)}", figure <= result.at_most
    verdict = "" if not target else "met" if verdict else "**missed**"
    ours, peer = number(result.ours, result.unit), number(result.peer, result.unit)
    return f"| {name} | {ours} | {peer} | {ratio} | {target} | {verdict} |"


def main():
    results, failed = [], False
    for name in sys.argv[1:] or PARTS:
        print(f"Running {name} ...", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                results += pool.submit(measure, name).result()
            except Exception as error:
                results.append(Result(name, None, note=str(error)))
                if not is_optional(error):
                    traceback.print_exc()
                    failed = True
    print("\n| Measure | ttskit | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")
    print("\n".join(map(row, results)))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
