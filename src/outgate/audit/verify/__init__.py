"""Verifies, with only the public key, that a journal has not been tampered with."""

from outgate.audit.journal.checkpoints import load_public_key
from outgate.audit.verify.journal import verify_journal
from outgate.audit.verify.results import Fault, FaultKind, Verification

__all__ = ["Fault", "FaultKind", "Verification", "load_public_key", "verify_journal"]
