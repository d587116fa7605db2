#!/bin/sh
# Starts a temporary PostgreSQL on loopback and prints its URL. With `stop`, stops it and removes its files.
#   export BAYESSPEC_TEST_POSTGRES="$(tests/data/postgres.sh)"
set -eu
directory="${BAYESSPEC_POSTGRES_DIRECTORY:-${TMPDIR:-/tmp}/bayesspec-postgres-$(id -u)}"

if ! ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1; then
    [ "${1:-}" = stop ] && exit 0
    (apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y postgresql) >&2
fi
bin="$(ls -d /usr/lib/postgresql/*/bin | sort -V | tail -n 1)"

# PostgreSQL refuses to run as root.
run_as_owner() {
    if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- "$@"); else "$@"; fi
}

if [ "${1:-}" = stop ]; then
    [ -f "$directory/data/postmaster.pid" ] && run_as_owner "$bin/pg_ctl" -D "$directory/data" -m immediate stop >&2
    rm -rf "$directory/data" "$directory/log" "$directory/password" "$directory/url"
    rmdir "$directory" 2>/dev/null || true
    exit 0
fi

if ! run_as_owner "$bin/pg_ctl" -D "$directory/data" status >/dev/null 2>&1; then
    mkdir -p -m 700 "$directory"
    rm -rf "$directory/data"
    port="$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')"
    password="$(python3 -c 'import secrets; print(secrets.token_hex(12))')"
    echo "$password" >"$directory/password"
    [ "$(id -u)" = 0 ] && chown -R postgres "$directory"
    run_as_owner "$bin/initdb" -D "$directory/data" -U tester --pwfile "$directory/password" -A scram-sha-256 -E UTF8 \
        --no-locale --no-sync >/dev/null
    run_as_owner "$bin/pg_ctl" -D "$directory/data" -l "$directory/log" -w start \
        -o "-c listen_addresses=127.0.0.1 -p $port -c unix_socket_directories= -c fsync=off" >&2
    echo "postgresql+psycopg://tester:$password@127.0.0.1:$port/postgres" >"$directory/url"
fi
cat "$directory/url"
