"""The six tables of arXiv 2302.10449, compared with Kallen's results."""
