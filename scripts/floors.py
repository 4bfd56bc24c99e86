"""Prints pip constraints that pin each dependency to the lowest version that we declare."""

import re
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def main() -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    lines = [*settings["build-system"]["requires"], *project["dependencies"]]
    for extra in project["optional-dependencies"].values():
        lines += extra
    for requirement in map(Requirement, lines):
        if requirement.name == project["name"]:
            continue
        floors = [each.version for each in requirement.specifier if each.operator == ">="]
        if not floors:
            sys.exit(f"pyproject.toml: give {requirement.name} a lowest version, with >=")
        print(f"{requirement.name}=={floors[0]}")
    cmake = (ROOT / "native/CMakeLists.txt").read_text()
    print("cmake=={}.*".format(*re.findall(r"cmake_minimum_required\(VERSION ([\d.]+)\)", cmake)))


if __name__ == "__main__":
    main()
