"""Runs one OpenStack program, in the environment that they are installed in.

Usage: service.py wsgi NAME MODULE PORT, service.py PROGRAM ARGUMENT..., or service.py each PROGRAM LINE...
The programs are the real ones. What is changed for them is all in this file: they cannot leave loopback,
they can share SQLite files, Dunnage's calls are noted and can be made to fail, the cell can be cut off from
the API, and the hypervisor is a fake that a test can hold up or make fail.
"""

import gc
import os
import re
import shlex
import socketserver
import sqlite3
import sys
import threading
import time
from importlib import import_module, metadata
from pathlib import Path
from wsgiref.simple_server import WSGIServer, make_server

from oslo_utils import netutils

FOLDER = Path(os.environ["TEST_CLOUD"])
SERVES_NOVA = sys.argv[1:3] == ["wsgi", "nova"]
# By database file, the thread and the connection that are writing to it.
WRITERS = {}
LOOPBACK = (None, "127.0.0.1", "::1", "localhost")


def stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in LOOPBACK:
        raise OSError(f"the test cloud stays on loopback, and {host!r} is not there")


class Cursor(sqlite3.Cursor):
    def execute(self, statement, *values):
        # A transaction that begins as a reader fails at once, instead of waiting, when it comes to write.
        # But Placement also opens a reader inside a writer, and that one must not wait for its own thread.
        database = self.connection
        if statement == "BEGIN" and WRITERS.get(database.path, (None, None))[0] != threading.get_ident():
            super().execute("BEGIN IMMEDIATE")
            WRITERS[database.path] = threading.get_ident(), database
            return self
        return super().execute(statement, *values)


class Database(sqlite3.Connection):
    path = ""

    def cursor(self):
        if SERVES_NOVA and self.path.endswith("cell1.db") and (FOLDER / "cut-off-cell").exists():
            raise sqlite3.DatabaseError("the cell is cut off")
        return super().cursor(Cursor)

    def commit(self):
        self._stop_writing()
        super().commit()

    def rollback(self):
        self._stop_writing()
        super().rollback()

    def _stop_writing(self):
        if WRITERS.get(self.path, (None, None))[1] is self:
            del WRITERS[self.path]


def connect(*arguments, connect=sqlite3.connect, **options):
    database = connect(*arguments, **options | {"factory": Database, "timeout": 100})
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = OFF")
    database.path = str(arguments[0])
    return database


def add_hypervisor():
    from nova.virt import fake

    class Hypervisor(fake.FakeDriverWithoutFakeNodes):
        vcpus, memory_mb, local_gb = 16, 32768, 500

        def get_available_resource(self, node):
            return super().get_available_resource(node) | {"hypervisor_type": "QEMU"}

        def update_provider_tree(self, tree, node, allocations=None):
            super().update_provider_tree(tree, node, allocations)
            inventory = tree.data(node).inventory
            tree.update_inventory(node, inventory | {"VCPU": inventory["VCPU"] | {"max_unit": 12}})

        def live_migration(self, context, instance, dest, done, undo, block=False, migrate_data=None):
            while (FOLDER / f"stall-{instance.uuid}").exists():
                time.sleep(0.05)
            if (FOLDER / f"roll-back-{instance.uuid}").exists():
                undo(context, instance, dest, migrate_data)
            else:
                done(context, instance, dest, block, migrate_data)
                self.instances.pop(instance.uuid, None)

        def post_live_migration_at_destination(self, context, instance, *_, **__):
            if (FOLDER / f"break-{instance.uuid}").exists():
                raise RuntimeError("the guest did not resume")
            self.spawn(context, instance, None, None, None, None)

    fake.Hypervisor = Hypervisor


class Threaded(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128


def watched(name, application):
    def serve(environment, respond):
        if not environment.get("HTTP_USER_AGENT", "").startswith("dunnage"):
            return application(environment, respond)
        target = "?".join(filter(None, (environment["PATH_INFO"], environment["QUERY_STRING"])))
        call = f"{name} {environment['REQUEST_METHOD']} {target}"

        def note(status, *rest):
            with (FOLDER / "calls").open("a") as calls:
                calls.write(f"{call} {status[:3]}\n")
            return respond(status, *rest)

        if (pattern := (FOLDER / "failing").read_text()) and re.search(pattern, call):
            note("500 Internal Server Error", [])
            return [b""]
        return application(environment, note)

    return serve


def serve_wsgi(name, module, port):
    del sys.argv[1:]
    server = make_server("127.0.0.1", int(port), watched(name, import_module(module).application), Threaded)
    print("Serving", flush=True)
    server.serve_forever()


def load(program):
    (entry,) = metadata.entry_points(group="console_scripts", name=program)
    return entry.load()


def run_each(program, *lines):
    """Once for each line of arguments, in turn. Importing takes most of a run, so it is done only once."""
    load(program)
    for line in lines:
        if os.fork() == 0:
            main(program, *shlex.split(line))
        if os.wait()[1]:
            sys.exit(f"{program} {line} failed")
    sys.exit()


def main(program, *arguments):
    if program == "wsgi":
        serve_wsgi(*arguments)
    if program == "each":
        run_each(*arguments)
    sys.argv[:] = [program, *arguments]
    run = load(program)
    if program == "nova-compute":
        add_hypervisor()
    sys.exit(run())


# Outside `main`, since a service's workers may be fresh processes that import this file.
sys.addaudithook(stay_on_loopback)
# The plug-in is the one beside these tests, wherever the environment was installed from.
sys.path.insert(0, str(Path(__file__).parents[3] / "infra/nova"))
# At its default pace the collector takes much of these programs' time.
gc.set_threshold(100_000)
# These find the machine's address by opening a socket toward the outside.
netutils.get_my_ipv4, netutils.get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"
sqlite3.connect = sqlite3.dbapi2.connect = connect

if __name__ == "__main__":
    main(*sys.argv[1:])
