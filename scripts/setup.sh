# Sourced by quickstart, test and install: system packages and a virtual environment.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# The system's Python, which every user can run.
python=${PYTHON:-/usr/bin/python3}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_packages [PACKAGE]...: what cachefs needs to build, and these.
install_packages() {
    local package missing=()
    if ! command -v dpkg-query > /dev/null; then
        echo "Not Debian or Ubuntu: this needs gcc, pkg-config, fuse3 and Python, with headers." >&2
        return
    fi
    for package in fuse3 libfuse3-dev gcc libc6-dev pkg-config python3-dev python3-venv "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null)" = installed ] ||
            missing+=("$package")
    done
    if [ ${#missing[@]} -gt 0 ]; then
        echo "Installing ${missing[*]}" >&2
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
    fi
}

# use_venv [EXTRAS [PIP OPTION]...]
# Install the checkout into .venv unless it is up to date, and put it on PATH.
use_venv() {
    local venv=$checkout/.venv extras=${1:-} digest
    local stamp=$venv/installed-$extras
    digest=$(cat "$checkout"/pyproject.toml "$checkout"/cachefs/fastpath/*.[ch] | cksum)
    if [ "$(cat "$stamp" 2> /dev/null)" != "$digest" ]; then
        echo "Installing cachefs into $venv" >&2
        [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
        "$venv/bin/pip" install --quiet "${@:2}" --editable "$checkout${extras:+[$extras]}"
        echo "$digest" > "$stamp"
    fi
    PATH=$venv/bin:$PATH
}
