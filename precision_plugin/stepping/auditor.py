"""When to audit a run, and what to do about the findings."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precision_plugin.stepping.supervisor import Supervisor


class Auditor:
    def __init__(self, run: "Supervisor") -> None:
        self.run = run
