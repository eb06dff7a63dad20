"""Four-vectors, Lorentz frames and kinematic observables."""
