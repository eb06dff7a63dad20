"""Readers and writers of the LHE, LHEH5 and HepMC formats."""
