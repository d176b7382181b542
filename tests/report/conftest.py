import pytest

from zyxc.report.findings import Findings


@pytest.fixture
def findings_of():
    def findings_of(frozen):
        return Findings(frozen._trace.program(), frozen._options, frozen._plan, "A test")

    return findings_of
