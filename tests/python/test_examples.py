"""Each example builds against an installation, and runs cleanly under Valgrind."""

import pytest
from installed import Installation
from support import ROOT

VALGRIND = [
    "valgrind",
    "--quiet",
    "--error-exitcode=99",
    "--leak-check=full",
    "--errors-for-leak-kinds=all",
    "--show-leak-kinds=all",
]

# Lines that follow from a program's inputs.
EXPECTED = {
    "flat_buffer": ["weights: 1 2 3 4 5 6 7 0", "gradients: 1 1 1 1 0 0 0 0", "w: 0.5 1.5 2.5 3.5"],
    "vectors": ["vector: 1 3 2 4 5 6", "bias after 3 steps: 40 48"],
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("examples"))


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.c")))
def test_example(installed, tmp_path, name):
    program = installed.build(ROOT / "examples" / f"{name}.c", tmp_path / name)
    lines = installed.run(*VALGRIND, program, cwd=tmp_path).splitlines()
    assert lines
    assert set(EXPECTED.get(name, [])) <= set(lines)
