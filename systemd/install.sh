#!/usr/bin/env bash
# Install or upgrade Spudsort as a service, on Raspberry Pi OS (Bookworm or Trixie, 64-bit) or JetPack 6.
#
#   sudo systemd/install.sh               from this checkout, online
#   sudo systemd/install.sh --bundle DIR  collect all dependencies in DIR, on a machine like the sorter
#   sudo DIR/install.sh                   from that directory, offline
#
# The script is idempotent, and never modifies site.yaml or the records.
# --root DIR installs the files under DIR and skips packages, users and services, for tests.
set -euo pipefail
umask 022

script_directory=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-/usr/bin/python3} # picamera2, lgpio and PyGObject come from apt, and are built for this interpreter
root=''
bundle=''

exit_with_error() {
    echo "install.sh: $*" >&2
    exit 2
}

while [ $# -gt 0 ]; do
    case $1 in
    --root) root=$(realpath -m "${2:?--root needs a directory}") ;;
    --bundle) bundle=$(realpath -m "${2:?--bundle needs a directory}") ;;
    *) exit_with_error "$1 is not an option. Use --bundle DIR, or none." ;;
    esac
    shift 2
done

[ -n "$root" ] || [ "$(id -u)" = 0 ] || exit_with_error "this must run as root. Use sudo."
[ "$(getconf LONG_BIT)" = 64 ] || exit_with_error "LiteRT needs a 64-bit system. Install the 64-bit Raspberry Pi OS."
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || exit_with_error "Python 3.10 or later is needed. Upgrade the system."

packages=(python3-venv)
if [ -e /etc/rpi-issue ]; then
    packages+=(python3-picamera2 python3-lgpio)
elif [ -e /etc/nv_tegra_release ]; then
    packages+=(python3-gi gir1.2-gstreamer-1.0 gstreamer1.0-plugins-base)
fi

install_packages() {
    dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
    local options=() apt_directory
    if [ -d "$script_directory/debs" ]; then
        # With the bundle as its only source, apt installs only the missing packages, and downgrades nothing.
        apt_directory=$(mktemp -d)
        mkdir -p "$apt_directory/lists/partial" "$apt_directory/parts"
        ln -s "$script_directory/debs" "$apt_directory/debs"
        echo "deb [trusted=yes] file:$apt_directory/debs ./" >"$apt_directory/sources.list"
        options=(-o "Dir::Etc::SourceList=$apt_directory/sources.list" -o "Dir::Etc::SourceParts=$apt_directory/parts"
            -o "Dir::State::Lists=$apt_directory/lists" -o APT::Sandbox::User=root)
    fi
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --yes --no-remove --no-install-recommends "${packages[@]}"
}

bundle_packages() {
    local cache deb package_index=0
    cache=$(mktemp -d)
    rm -rf "$bundle/debs"
    mkdir -p "$cache/partial" "$bundle/debs"
    apt-get update
    # An empty list of installed packages makes apt fetch every dependency, as a new system image may need.
    apt-get install --yes --download-only --no-install-recommends -o Dir::State::status=/dev/null \
        -o "Dir::Cache::archives=$cache" -o APT::Sandbox::User=root "${packages[@]}"
    for deb in "$cache"/*.deb; do
        package_index=$((package_index + 1))
        cp "$deb" "$bundle/debs/$package_index.deb"
        dpkg-deb --field "$deb"
        printf 'Filename: ./%s.deb\nSize: %s\nSHA256: %.64s\n\n' "$package_index" "$(stat -c %s "$deb")" "$(sha256sum <"$deb")"
    done >"$bundle/debs/Packages"
    rm -rf "$cache"
}

# apt's picamera2 is compiled against the system's numpy, and fails to import under numpy 2 if built for numpy 1.
# A system numpy too old for Spudsort, as on JetPack 6, has no dependents here and is not pinned.
get_numpy_requirement() {
    "$python" - <<'PYTHON'
from importlib import metadata

try:
    version = metadata.version("numpy")
except metadata.PackageNotFoundError:
    version = "0.0"
print(f"numpy=={version}" if tuple(map(int, version.split(".")[:2])) >= (1, 24) else "numpy")
PYTHON
}

make_bundle() {
    local build_venv
    build_venv=$(mktemp -d)
    "$python" -m venv "$build_venv"
    rm -rf "$bundle/wheels"
    mkdir -p "$bundle/wheels"
    "$build_venv/bin/pip" wheel --quiet --wheel-dir "$bundle/wheels" "$script_directory/.." "$(get_numpy_requirement)"
    rm -rf "$build_venv"
    cp "$script_directory"/{install.sh,spudsort.service,60-spudsort.rules} "$bundle"
    [ -n "$root" ] || bundle_packages
    echo "Copy $bundle to the sorter, and run its install.sh there with sudo."
}

# Each release has its own virtual environment, so a failed install leaves the current release intact.
install_release() {
    local releases=$root/opt/spudsort source=("$script_directory/..") previous
    [ ! -d "$script_directory/wheels" ] || source=(--no-index --find-links "$script_directory/wheels" "$script_directory"/wheels/spudsort-*.whl)
    mkdir -p "$releases"
    release=$(mktemp -d "$releases/release-XXXXXX")
    trap 'rm -rf "$release"' EXIT
    chmod 755 "$release"
    "$python" -m venv --system-site-packages "$release"
    "$release/bin/pip" install --quiet "${source[@]}" "$(get_numpy_requirement)"
    "$release/bin/python" -I -c 'from spudsort.inference.model import load_model; load_model()'
    if [ -e "$root/etc/spudsort/site.yaml" ] && [ -e "$releases/current" ]; then
        "$release/bin/spudsort" check --site "$root/etc/spudsort/site.yaml" ||
            exit_with_error "the new version rejects site.yaml, so the old version stays active. Fix the file, and run this again."
    fi
    trap - EXIT
    sync --file-system "$release"
    previous=$(readlink "$releases/current" || true)
    ln -sfn "$(basename "$release")" "$releases/next"
    mv -T "$releases/next" "$releases/current"
    find "$releases" -maxdepth 1 -name 'release-*' ! -path "$release" ! -name "${previous:-none}" -exec rm -rf {} +
}

install_files() {
    install -D -m 644 "$script_directory/spudsort.service" "$root/etc/systemd/system/spudsort.service"
    install -D -m 644 "$script_directory/60-spudsort.rules" "$root/etc/udev/rules.d/60-spudsort.rules"
    mkdir -p "$root/etc/spudsort" "$root/usr/local/bin"
    ln -sfn /opt/spudsort/current/bin/spudsort{,-calibrate} "$root/usr/local/bin"

    local config=$root/boot/firmware/config.txt
    if [ -e "$config" ] && ! grep -q '^dtparam=strict_gpiod' "$config"; then
        # A dtparam applies to the last dtoverlay, so an empty one first returns to the base device tree.
        printf '\n[all]\n# Spudsort: a pin whose process dies becomes an input, so its valve closes.\n%s\n%s\n' \
            'dtoverlay=' 'dtparam=strict_gpiod' >>"$config"
        echo "Added strict_gpiod to config.txt. Reboot before sorting."
    fi
}

start_service() {
    groupadd --force --system gpio
    id spudsort >/dev/null 2>&1 ||
        useradd --system --user-group --home-dir /var/lib/spudsort --shell /usr/sbin/nologin spudsort
    install -d -o spudsort -g spudsort -m 770 /var/lib/spudsort
    systemctl enable spudsort
    [ -d /run/systemd/system ] || return 0 # an image that is being built
    udevadm control --reload
    udevadm trigger --subsystem-match={gpio,video4linux,media,dma_heap}
    systemctl daemon-reload
    systemctl try-restart spudsort
}

[ -n "$root" ] || install_packages
if [ -n "$bundle" ]; then
    make_bundle
    exit
fi
install_release
install_files
[ -n "$root" ] || start_service
[ -e "$root/etc/spudsort/site.yaml" ] || echo "Next, run: sudo spudsort-calibrate"
echo "Spudsort is installed."
