"""The audit trail: events, the journal that stores them, and the tools that read or export it. Internal."""
