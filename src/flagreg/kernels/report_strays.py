"""`flagreg.report_strays`."""

from flagreg.dispatch.checks import report_strays

__all__ = ["report_strays"]
