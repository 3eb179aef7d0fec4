"""Files, clocks, hosts, interrupts and progress: nothing here knows about attention."""
