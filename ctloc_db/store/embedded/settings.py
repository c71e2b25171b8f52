"""The embedded server's settings. `ALTER SYSTEM` overrides them."""

from ctloc_db.store.embedded.address import PORT

_SETTINGS = {
    "listen_addresses": "",
    "port": PORT,
    "unix_socket_directories": ".",  # the data directory
    "unix_socket_permissions": "0700",
    "shared_buffers": "256MB",
    "work_mem": "32MB",
    "maintenance_work_mem": "512MB",  # an HNSW build slows sharply once its graph no longer fits
    "dynamic_shared_memory_type": "mmap",  # a container's /dev/shm is too small for parallel builds
    "max_wal_size": "2GB",
    "random_page_cost": 1.1,
    "jit": "off",  # compiling takes longer than ctloc's queries do
    "timezone": "UTC",
    "log_timezone": "UTC",
    # Statements, their parameters and even error messages can quote a path, and a path can contain a name.
    "log_min_messages": "log",
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
    "log_parameter_max_length": 0,
    "log_checkpoints": "off",
}
_NON_DURABLE_SETTINGS = {"fsync": "off", "synchronous_commit": "off", "full_page_writes": "off"}


def render_configuration(*, durable: bool) -> str:
    """The text of `postgresql.conf`."""
    settings = _SETTINGS if durable else _SETTINGS | _NON_DURABLE_SETTINGS
    lines = [f"{name} = '{value}'\n" for name, value in settings.items()]
    return "# ctloc rewrites this file at every start. Use ALTER SYSTEM to change a setting.\n" + "".join(
        lines
    )
