"""Where and how work is executed."""
