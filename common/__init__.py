"""What every package needs and is no protocol: errors, units, tasks, waiting, the state folder."""
