"""What is wrong with a corpus, and how good a voice is: the audit, its review, and evaluation."""

from ttskit.quality.auditing import audit
from ttskit.quality.evaluation import Evaluation, evaluate
from ttskit.quality.report import Finding, Report

__all__ = ["Evaluation", "Finding", "Report", "audit", "evaluate"]
