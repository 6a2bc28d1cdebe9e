"""From tiles and layouts to each rank's work and traffic. Needs no process group."""
