"""nginx's configuration. It holds checked addresses and fixed text, and no path of the user's."""

import os
from collections.abc import Sequence

from cachefs.peers import ring, wire
from cachefs.peers.hosts import Address
from cachefs.peers.program import Features

# nginx runs in a folder beside the cache's data, and these are in it.
CONFIG, IDENTITY = "nginx.conf", "tls.pem"
OUTBOUND, DAEMON = "out.sock", "daemon.sock"
PREFIX = "/proc/self/cwd/"
ARGUMENTS = ("-p", PREFIX, "-c", CONFIG)

TLS_NAME = "cachefs-peer"
FILES_URL = "/files/"
ALONE_URL = "/alone"  # like wire.URL, with no failover
# After this much silence from a peer, nginx tries the next.
SILENCE_SECONDS = 1.3
_MIN_IDLE_CONNECTIONS = 64


def idle_connections(members: int) -> int:
    """How many connections to its peers a node keeps open for later."""
    return max(_MIN_IDLE_CONNECTIONS, members)


def render(members: Sequence[Address], listen: Sequence[Address | str], features: Features) -> str:
    tls, threads = features
    # Health is the daemon's business. nginx would try a hung peer again on a reader's time.
    servers = "\n        ".join(
        f"server {member} weight={ring.WEIGHT} max_fails=0;" for member in members
    )
    listens = "\n        ".join(f"listen {at}{' ssl' * tls} backlog=4096;" for at in listen)
    silence, scheme = f"{SILENCE_SECONDS * 1000:.0f}ms", "https" if tls else "http"
    # Root's nginx looks up its default user, whose group conda-forge's build may not find.
    user = "user root root;" * (os.geteuid() == 0)
    return f"""\
# Written by cachefs at each start.
daemon off;
# One process, so that none is left behind when it is killed.
master_process off;
{user}
pid nginx.pid;
lock_file nginx.lock;
error_log stderr crit;
{"thread_pool default threads=8;" * threads}
events {{ worker_connections {4096 + 16 * len(members)}; }}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path tmp;
    proxy_temp_path tmp;
    fastcgi_temp_path tmp;
    scgi_temp_path tmp;
    uwsgi_temp_path tmp;
    client_max_body_size {wire.MAX_ASK_BYTES};
    client_body_buffer_size {wire.MAX_ASK_BYTES};
    client_header_timeout 5s;
    client_body_timeout 5s;
    send_timeout 5s;
    keepalive_timeout 75s;
    keepalive_requests 1000000;
    {_TLS if tls else ""}
    upstream owners {{
        hash $http_x_route consistent;
        {servers}
        keepalive {idle_connections(len(members))};
    }}

    # This node's questions. An internal location answers 404, with no need of the rewrite module.
    server {{
        listen unix:{OUTBOUND};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_buffering off;
        proxy_buffer_size 1m;
        proxy_buffers 4 1m;
        proxy_connect_timeout {silence};
        proxy_send_timeout {silence};
        proxy_read_timeout {silence};
        proxy_ignore_headers X-Accel-Redirect X-Accel-Buffering X-Accel-Limit-Rate;
        add_header X-Tried $upstream_status always;
        location = {wire.URL} {{
            proxy_pass {scheme}://owners;
            proxy_next_upstream error timeout http_502 http_504 non_idempotent;
            proxy_next_upstream_tries 2;
        }}
        location = {ALONE_URL} {{
            proxy_pass {scheme}://owners{wire.URL};
            proxy_next_upstream off;
        }}
        location / {{ internal; }}
    }}

    # Those of its peers. The daemon checks each, and may name a cache file to send.
    server {{
        {listens}
        location = {wire.URL} {{
            scgi_pass unix:{DAEMON};
            scgi_pass_request_headers off;
            scgi_param PROOF $http_x_proof;
            scgi_param RANGE $http_range$http_if_range;
            scgi_buffering off;
            scgi_buffer_size 256k;
            scgi_buffers 4 256k;
            scgi_read_timeout 5s;
        }}
        location {FILES_URL} {{
            internal;
            alias {PREFIX}../data/;
            sendfile on;
            {"aio threads;" * threads}
            output_buffers 1 1m;
            etag off;
            add_header X-Answer $upstream_http_x_answer;
        }}
        location / {{ internal; }}
    }}
}}
"""


_TLS = f"""
    ssl_protocols TLSv1.3;
    ssl_certificate {IDENTITY};
    ssl_certificate_key {IDENTITY};
    ssl_client_certificate {IDENTITY};
    ssl_verify_client on;
    proxy_ssl_protocols TLSv1.3;
    proxy_ssl_certificate {IDENTITY};
    proxy_ssl_certificate_key {IDENTITY};
    proxy_ssl_trusted_certificate {IDENTITY};
    proxy_ssl_verify on;
    proxy_ssl_name {TLS_NAME};
    proxy_ssl_session_reuse off;
"""
