"""Event generation, from the card to the output file."""
