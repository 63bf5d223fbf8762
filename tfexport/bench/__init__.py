"""Measuring runners: parity, accuracy and latency. No backend is named here."""
