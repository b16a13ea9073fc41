"""Whether difftest's findings name a report's cause."""

from collections.abc import Collection
from typing import Any

Finding = dict[str, Any]
NAMED, UNNAMED, WRONGLY_NAMED = "named", "unnamed", "wrongly named"


def _is_wrong(finding: Finding, right: Collection[str]) -> bool:
    cause = finding["cause"]
    if cause == "ambiguous" and any(name in right for name in finding.get("candidates", [])):
        return False
    return cause != "unexplained" and cause not in right


def score(findings: list[Finding], right: Collection[str]) -> str:
    """A wrong name in any finding outweighs a right one in the first."""
    if any(_is_wrong(finding, right) for finding in findings):
        return WRONGLY_NAMED
    return NAMED if findings and findings[0]["cause"] in right else UNNAMED


def causes_given(findings: list[Finding]) -> str:
    """Each once, and that of the first finding first."""

    def text(finding: Finding) -> str:
        candidates = " or ".join(finding.get("candidates", []))
        return f"{finding['cause']} ({candidates})" if candidates else str(finding["cause"])

    return ", ".join(dict.fromkeys(map(text, findings)))
