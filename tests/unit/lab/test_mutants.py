"""Each mutant's edits apply to the product as it is now."""

from pathlib import Path

import pytest

import gpusteward
from gpusteward_lab import mutants


@pytest.mark.parametrize("name", mutants.MUTANTS)
def test_a_mutant_names_one_place_in_the_source_and_compiles(name):
    for file, old, new in mutants.MUTANTS[name]:
        source = Path(gpusteward.__file__).parent.joinpath(file).read_text()
        assert source.count(old) == 1
        compile(source.replace(old, new), file, "exec")


def test_all_mutants_can_be_written_into_one_copy(tmp_path):
    copy = mutants.write(tmp_path, mutants.MUTANTS) / "gpusteward"
    for file, _, new in (edit for edits in mutants.MUTANTS.values() for edit in edits):
        assert new in (copy / file).read_text()
        compile((copy / file).read_text(), file, "exec")
