"""Requests that wait for a person.

The gateway that holds a request stores it. Approvers, in any process, add votes to that record. The holder
reads them, journals them and only then closes the record, so nothing passes on a vote that is not on record.
"""

from outgate.sessions.approvals.records import Answer, NotApproved, Question
from outgate.sessions.approvals.service import Approvals

__all__ = ["Answer", "Approvals", "NotApproved", "Question"]
