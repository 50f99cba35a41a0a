"""The parts of the benchmark. None of this is installed with rdmap2p."""
