"""Follows the two tutorials on tables: their files and their commands, on free ports."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from parties import ENVIRONMENT, free_ports, wait_for

from hushtorch.policy.state_folder import StateFolder

DOCS = Path(__file__).parents[2] / "docs"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def follow(page, owners, root):
    """Gives what each command printed, the page's own blocks, and each owner's requests."""
    ports = dict(zip(("8771", "8772", "8773"), free_ports(3), strict=True))
    text = re.sub(r":(877\d)", lambda found: f":{ports[found[1]]}", (DOCS / page).read_text())
    blocks = re.findall(r'```(\w+) title="(.*?)"\n(.*?)```', text, re.DOTALL)
    started, printed, asked = [], {}, []

    def start(title, *arguments):
        with (log := root / f"{title}.log").open("w") as file:
            options = {"cwd": root, "env": ENVIRONMENT | {"PATH": PATH}, "stdout": file}
            started.append(subprocess.Popen(arguments, stderr=file, **options))
        return started[-1], log

    def approve():
        for owner in owners:
            folder = StateFolder(root / owner / f"{owner}-state")
            for request in folder.waiting():
                asked.append(owner)
                folder.answer(request, True, False)

    try:
        for kind, title, body in blocks:
            if title == "start":
                for party in (*owners, "dealer"):
                    worker, log = start(party, *shlex.split(body.replace(owners[0], party)))
                    wait_for(lambda w=worker, log=log: w.poll() or "listening" in log.read_text())
            elif kind == "sh" and title != "approve":
                process, log = start(title, "bash", "-e", "-c", body)
                is_run = title == "run"
                wait_for(lambda p=process, r=is_run: (r and approve()) or p.poll() is not None, 300)
                printed[title] = log.read_text()
                assert process.returncode == 0, printed[title]
            elif kind not in ("sh", "text"):
                (root / title).write_text(body)
    finally:
        for process in started:
            process.kill()
            process.wait()
    return printed, {title: body for _, title, body in blocks}, asked


@pytest.mark.slow
def test_from_two_hospitals_excel_files_to_a_regression_table(tmp_path):
    printed, blocks, asked = follow("hospitals.md", ["north", "south"], tmp_path)
    assert sorted(asked) == ["north", "north", "south", "south"]
    # The last digit of a tiny p-value varies with the rounding.
    assert all(line[:37] in printed["run"] for line in blocks["output"].splitlines())
    rows = pd.concat(map(pd.read_excel, tmp_path.glob("*/patients.xlsx")), ignore_index=True)
    expected = smf.glm("progression ~ age + sex + bmi + bp", rows).fit()
    for term, coefficient in expected.params.items():
        line = rf"{re.escape(term)} +{coefficient:.4g} +{expected.bse[term]:.4g} "
        assert re.search(line, printed["run"])


@pytest.mark.slow
def test_from_a_banks_and_a_shops_files_to_a_model(tmp_path):
    printed, _, asked = follow("bank-and-shop.md", ["bank", "shop"], tmp_path)
    assert sorted(asked) == ["bank", "shop"]
    assert "2,000" in printed["run"]
    assert re.findall(r",(yes|no)\b", (tmp_path / "risks.csv").read_text()) == ["no", "yes"]
