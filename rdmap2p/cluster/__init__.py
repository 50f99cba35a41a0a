"""The controller, its workers, and the launchers that start them."""
