"""For each report, the names of causes that are right for it."""

CAUSES: dict[str, tuple[str, ...]] = {}
