"""Runs the examples of docs/python.md."""

import re

import support


def test_the_examples_run(tmp_path, monkeypatch):
    guide = (support.ROOT / "docs" / "python.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert len(examples) == guide.count("```python") > 0
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples:
        exec(example, names)
