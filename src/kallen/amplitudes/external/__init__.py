"""Matrix elements that other programs compute."""
