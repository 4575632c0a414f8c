# Sourced by quickstart, test and install: system packages and a virtual environment.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2> /dev/null
}

# Only the system's folders are searched: every user must be able to run what is installed.
find_python() {
    local candidate candidates=(/usr/{,local/}bin/python3{,.[1-9][0-9]})
    if [ -n "${PYTHON:-}" ]; then
        candidates=("$PYTHON")
    elif [ ! -e /usr/bin/python3 ] && command -v dpkg-query > /dev/null; then
        echo /usr/bin/python3 # install_packages brings it
        return
    fi
    for candidate in "${candidates[@]}"; do
        if is_new_enough "$candidate"; then
            command -v "$candidate" # in full, because sudo has a PATH of its own
            return
        fi
    done
    echo "cachefs needs Python 3.10 or later, which ${PYTHON:-/usr/bin/python3} is not." >&2
    echo "Install one with its headers (on RHEL: dnf install python3.12-devel)," \
        "or name one: PYTHON=/path/to/python3.12 $0" >&2
    return 1
}

python=$(find_python)

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_packages [PACKAGE]...: what cachefs needs to build, and these.
install_packages() {
    local package missing=() series=python3
    if ! command -v dpkg-query > /dev/null; then
        echo "Not Debian or Ubuntu: this needs gcc, pkg-config, fuse3, xxHash and Python," \
            "with headers." >&2
        return
    fi
    [[ $python != /usr/bin/python3.* ]] || series=${python##*/}
    for package in fuse3 lib{fuse3,xxhash,c6}-dev gcc pkg-config "$series"-{dev,venv} "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null)" = installed ] ||
            missing+=("$package")
    done
    if [ ${#missing[@]} -gt 0 ]; then
        echo "Installing ${missing[*]}" >&2
        [ -n "${has_package_lists:-}" ] || as_root apt-get update -qq
        has_package_lists=1
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
        python=$(find_python)
    fi
}

# unpack_program PACKAGE PROGRAM FOLDER: take one program from a package, without installing that.
unpack_program() (
    scratch=$(mktemp -d)
    trap 'rm -r "$scratch"' EXIT
    chmod 1777 "$scratch" # apt downloads as a user of its own
    cd "$scratch"
    apt-get download -qq "$1" || { as_root apt-get update -qq && apt-get download -qq "$1"; }
    dpkg-deb --fsys-tarfile "$1"_*.deb | tar -x -C "$3" --strip-components=3 "./usr/bin/$2"
)

make_venv() {
    local venv=$checkout/.venv
    if [ ! -x "$venv/bin/pip" ] || ! is_new_enough "$venv/bin/python"; then
        "$python" -m venv --clear "$venv"
    fi
}

# use_venv [EXTRAS [PIP OPTION]...]
# Install the checkout into .venv unless it is up to date, and put it on PATH.
use_venv() {
    local venv=$checkout/.venv extras=${1:-} digest
    local stamp=$venv/installed-$extras
    digest=$(cat "$checkout"/pyproject.toml "$checkout"/cachefs/native/src/{,*/}*.[ch] | cksum)
    if [ "$(cat "$stamp" 2> /dev/null)" != "$digest" ]; then
        echo "Installing cachefs into $venv" >&2
        make_venv
        "$venv/bin/pip" install --quiet "${@:2}" --editable "$checkout${extras:+[$extras]}"
        echo "$digest" > "$stamp"
    fi
    PATH=$venv/bin:$PATH
}
