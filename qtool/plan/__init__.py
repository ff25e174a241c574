"""From headers and options to one checked job per tensor. Planning reads no tensor's values."""
