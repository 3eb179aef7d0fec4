"""A short process on each host, in which their grids swap notes before the first run."""

import json
import sys
import threading
from pathlib import Path

from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import Hosts
from bigbird_jax.study.environment import describe
from bigbird_jax.study.processes import exit_with_parent


def main(order: str) -> None:
    """Replaces the note in the order's file with every process's note and environment."""
    threading.Thread(target=exit_with_parent, daemon=True).start()
    fields = json.loads(order)
    hosts, path = Hosts(**fields["hosts"]), Path(fields["note"])
    try:
        hosts.join(fields["wait_seconds"], fields["timeout_seconds"])
        notes = hosts.gather(json.loads(path.read_text()) | {"environment": describe()})
    except UserError as error:
        notes = [{"error": str(error)}]
    hosts.leave()
    path.write_text(json.dumps(notes))


if __name__ == "__main__":
    main(sys.argv[1])
