"""The stress run: jobs that check every byte, the faults that hit them, and the audits."""
