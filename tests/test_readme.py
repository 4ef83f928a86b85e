"""The README's example runs."""

import re
from pathlib import Path


def test_the_python_example_runs(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], names)
    assert len(names["predictions"]) == 30 * names["events"]["subject_id"].nunique()
