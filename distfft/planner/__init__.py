"""From layouts and node topology to one rank's list of steps. Plain data: no MPI, devices or clocks."""
