"""Facts about secret data that a run depends on. They are revealed with its first scores."""

from dataclasses import dataclass, field

from torch import Tensor

from hushtorch.errors import DataError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.training.placement import reveal


@dataclass
class DataChecks:
    """Whether the data can be trained on. Real workers would go on if it could not."""

    passed: list[Tensor] = field(default_factory=list)
    """A bit for each check, which is shared if the data is."""
    problems: list[str] = field(default_factory=list)

    def add(self, passes: Tensor, problem: str) -> None:
        if problem in self.problems:  # One bit then tells less than two would.
            place = self.problems.index(problem)
            self.passed[place] = passes & self.passed[place]
        else:
            self.passed, self.problems = [*self.passed, passes], [*self.problems, problem]

    @property
    def are_secret(self) -> bool:
        return any(isinstance(each, EncodedTensor) for each in self.passed)

    def require(self) -> None:
        self.passed = [*map(reveal, self.passed)]
        for passes, problem in zip(self.passed, self.problems, strict=True):
            if not passes:
                raise DataError(problem)
