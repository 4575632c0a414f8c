"""An nginx that lacks a module works if it can, and else the user hears why."""

import os

import pytest
from peerkit import LARGE, read

from cachefs.peers.program import find_nginx
from rig.mounts import report

# The real nginx, less one option of its build and the directives that come with that.
LESSER_NGINX = """#!/bin/sh
if [ "$1" = -V ]; then {nginx} -V 2>&1 | sed 's/ {option}//' >&2; exit; fi
if word=$(grep -o -m 1 -E '{directives}' nginx.conf); then
    echo "nginx: [emerg] unknown directive \\"$word\\" in nginx.conf" >&2
    exit 1
fi
exec {nginx} "$@"
"""


@pytest.fixture
def nginx_without(work, monkeypatch):
    def install(option, directives):
        script = LESSER_NGINX.format(nginx=find_nginx(), option=option, directives=directives)
        (work / "bin").mkdir()
        (work / "bin/nginx").write_text(script)
        (work / "bin/nginx").chmod(0o755)
        monkeypatch.setenv("PATH", str(work / "bin"), prepend=os.pathsep)

    return install


def doctors_finding(source):
    return next(each for each in report("doctor", source, check=False) if each["check"] == "nginx")


def test_an_nginx_without_threads_serves(cluster, dataset, nginx_without):
    nginx_without("--with-threads", "thread_pool|aio threads")
    reader, _ = cluster(2).start(dataset)
    read(reader, dataset, LARGE)
    assert reader.status()["peer_bytes"] > 0
    assert doctors_finding(dataset)["ok"]


def test_an_nginx_without_tls_is_refused_unless_tls_is_off(cluster, dataset, nginx_without):
    nginx_without("--with-http_ssl_module", "ssl_protocols")
    group = cluster(1)
    with pytest.raises(AssertionError, match=r"built without TLS.*--no-peer-tls"):
        group.node(0, dataset).start()
    finding = doctors_finding(dataset)
    assert not finding["ok"] and "built without TLS" in finding["detail"]
    assert group.node(0, dataset, "--no-peer-tls").start().problems() == {}


def test_doctor_has_nginx_test_the_configuration(dataset, nginx_without):
    nginx_without("--with-nothing", "scgi_temp_path")
    finding = doctors_finding(dataset)
    assert not finding["ok"] and 'unknown directive "scgi_temp_path"' in finding["detail"]
