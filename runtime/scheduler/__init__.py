"""Admission, prefill, preemption and threads: what runs when."""
