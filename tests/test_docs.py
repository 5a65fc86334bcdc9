"""The examples and the manual's code run as written, and print what it shows."""

import doctest
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
CODE_AND_OUTPUT = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := CODE_AND_OUTPUT.findall(page.read_text(encoding="utf-8")))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_the_manual(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in BLOCKS[page]:
        exec(compile(code, page, "exec"), names)
        printed, leeway = capsys.readouterr().out, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert not shown or doctest.OutputChecker().check_output(shown, printed, leeway), printed
    assert "jo" in names


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("quickstart", ["log-likelihood -81.565", "valid = True", "100 of 401 points are invalid"]),
        ("crossing", ["Not valid on this domain", "valid: False", "valid: True"]),
        ("analysis", ["more bitter rating by 21 (95% interval 7 to 69)"]),
        ("ratings", ["iterative solver", "items absorbed", "Correlation with true quality"]),
        ("trial", ["sd(Intercept | id)", "drug over control", "Power of the last visit alone"]),
        ("network", ["Crossings among 1,000,000 points: 0"]),
        ("posterior", ["Divergences: 0. Certified: 1000 of 1000 draws"]),
        ("tuning", ["Validation loss fell"]),
        ("influence", ["The most influential row is 0"]),
    ],
)
def test_the_examples(example, expected, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [example])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    plt.close("all")
    output = capsys.readouterr().out
    assert [part for part in expected if part not in output] == []


def test_the_api_reference_is_that_of_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == page, "Run python docs/build_api.py"
