"""Cross-check of the phase spaces on random processes. Run it with `python -m validation`."""
