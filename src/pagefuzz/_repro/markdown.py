"""The bug report that goes with a script."""

import re

from pagefuzz._logs import portable
from pagefuzz._report.history import describe_history
from pagefuzz._report.text import printable, title
from pagefuzz._repro.order import Order, Script
from pagefuzz._store.ledger import Defect

# GitHub takes 65,536 characters in an issue.
_LONGEST_PASTED = 50_000
_EXPECTED = {
    "output": "The output agrees with attention in float64, to within rounding.",
    "lse": "The log-sum-exp agrees with attention in float64, to within rounding.",
    "cache": "The cache holds the new tokens, and no other slot changes.",
    "inputs": "The inputs are left as they were.",
    "guards": "Nothing is written outside the output and the cache.",
}


def markdown(order: Order, script: Script, name: str, shown: str, defect: Defect | None) -> str:
    """`shown` is what the script printed when it was run."""
    fixture, failure = order.fixture, order.failure
    device = f"{fixture.device}" + ", under Triton's interpreter" * (
        "TRITON_INTERPRET" in script.text
    )
    versions = {"Device": device, **script.versions}
    parts = [
        f"# {_text(defect.summary if defect else title(fixture.backend, failure))}",
        *(_text(line) for line in order.evidence()),
        _block("\n".join(describe_history(fixture.scenario, failure))),
        "## Expected",
        _EXPECTED.get(failure.check, "The call returns."),
        *(
            [f"On whether the input is valid: {_text(defect.contract)}."]
            if defect and defect.contract
            else []
        ),
        "## Got",
        _block(portable(shown)),
        "## Environment",
        "\n".join(f"- {_text(what)}: {_text(each)}" for what, each in versions.items()),
        "## To reproduce",
        f"The script {_text(name)} gave the result above in that environment. "
        "It prints `passed` once the defect is gone.",
        _block(script.text, "python") if len(script.text) < _LONGEST_PASTED else "It is attached.",
    ]
    return printable("\n\n".join(parts)) + "\n"


def _text(text: str) -> str:
    """Shows as it is written, and mentions no one."""
    escaped = re.sub(r"[\\`*<\[|&~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("@", "@<!-- -->")


def _block(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
