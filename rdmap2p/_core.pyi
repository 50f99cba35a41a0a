"""Types of the compiled core. The headers under csrc/ hold the contracts."""

# Memory

# Engine

# Verbs
