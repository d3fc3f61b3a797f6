"""Transcribing files: where each transcript goes, in what form, and how a killed run goes on."""
