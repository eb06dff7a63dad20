"""The differential cross section of a collision: cuts, scales, luminosities and their product."""
