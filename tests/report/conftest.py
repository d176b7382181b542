import pytest

from zyxc.report.plan_report import PlanReport


@pytest.fixture
def report_of():
    def report_of(frozen):
        return PlanReport(frozen._trace.program(), frozen._options, frozen._plan, "A test")

    return report_of
