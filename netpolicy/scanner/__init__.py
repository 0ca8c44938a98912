"""Finds planted credentials in what a sandbox sends, and keeps them out of what is logged."""

from tightbox.netpolicy.scanner.scanner import Scanner, ScanStream
from tightbox.netpolicy.scanner.search import Finding

__all__ = ["Finding", "ScanStream", "Scanner"]
