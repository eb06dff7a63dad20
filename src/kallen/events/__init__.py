"""Events as arrays, and event files."""
