"""Printing the compiled figures, and holding them to their bounds."""

from benchmarks import harness


class Report:
    """Tables in Markdown. A figure beyond its bound is marked, and fails the run at its end."""

    def __init__(self, platform: str, bounded_only: bool) -> None:
        self.platform = platform
        self.bounded_only = bounded_only
        self.moved: dict[str, float] = {}  # bytes a parameter, by optimizer step
        self.passed = 0
        self.failures: list[str] = []

    @property
    def on_gpu(self) -> bool:
        return self.platform == "H100"

    def table(self, title: str, *columns: str) -> None:
        print(f"\n{self.platform}: {title}\n")
        harness.table_head(*columns)

    def holds(self, claim: str, condition: bool) -> bool:
        if condition:
            self.passed += 1
        else:
            self.failures.append(f"{self.platform}: {claim}")
        return condition

    def figure(self, what: str, value: float, bound: float | None = None) -> str:
        """The cell for `value`, which must be at most `bound`."""
        if bound is None or self.holds(f"{what} is {value:.3f}, above {bound}", value <= bound):
            return f"{value:.2f}"
        return f"**{value:.2f}, above {bound}**"
