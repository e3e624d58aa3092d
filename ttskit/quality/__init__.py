"""What is wrong with a corpus: the audit and its review."""

from ttskit.quality.auditing import audit
from ttskit.quality.report import Finding, Report

__all__ = ["Finding", "Report", "audit"]
