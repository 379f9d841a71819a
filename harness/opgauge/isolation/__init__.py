"""Where the code under test runs: worker processes, guarded memory, and the calls that are sent to them."""
