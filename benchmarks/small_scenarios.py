"""`pagefuzz fuzz` without serving sizes, which take most of a long search's time.

python benchmarks/small_scenarios.py --backend fa3 --examples 1500
"""

import sys
from dataclasses import replace
from unittest import mock

from pagefuzz._cli import fuzz
from pagefuzz._cli.main import main
from pagefuzz._search.job import load_jobs


def small_jobs(*arguments, **named):
    jobs = load_jobs(*arguments, **named)
    return [replace(job, serving_sizes=False, huge_pools=False) for job in jobs]


if __name__ == "__main__":
    with mock.patch.object(fuzz, "load_jobs", small_jobs):
        sys.exit(main(["fuzz", *sys.argv[1:]]))
