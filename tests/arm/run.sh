#!/usr/bin/env bash
# Install the wheel for 64-bit Arm with Bookworm's numpy, replay a short clip under qemu as a Raspberry Pi 5's
# Cortex-A76, and check that the results match the host's. Needs Debian 12 and its qemu-user-static.
#
#   tests/arm/run.sh VENV_BIN WORK_DIR
set -euo pipefail
project_directory=$(cd "$(dirname "$0")/../.." && pwd)
bin_directory=$(realpath "$1")
mkdir -p "$2"
cd "$2"
command -v qemu-aarch64-static >/dev/null || { echo "Install qemu-user-static first." >&2 && exit 2; }

if [ ! -e root/usr/bin/python3.11 ]; then
    mkdir -p apt/{lists,archives}/partial root/proc
    apt_options=(-q -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1 -oDir::State::status=/dev/null
        -oDir::State::Lists="$PWD/apt/lists" -oDir::Cache="$PWD/apt" -oAPT::Sandbox::User="$(id -un)")
    apt-get "${apt_options[@]}" update >/dev/null
    apt-get "${apt_options[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6 >/dev/null
    for package in apt/archives/*.deb; do dpkg -x "$package" root; done
    # XNNPACK chooses its kernels from this file, and crashes on the host's.
    printf 'processor\t: 0\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0b\n\n' \
        'fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp' \
        >root/proc/cpuinfo
fi

rm -rf wheels site clip
"$bin_directory/pip" wheel --quiet --no-deps --wheel-dir wheels "$project_directory"
"$bin_directory/pip" wheel --quiet --no-deps --wheel-dir wheels colorzero
"$bin_directory/pip" install --quiet --target site --no-compile --only-binary=:all: --find-links wheels --python-version 3.11 \
    --platform=manylinux_2_{17,24,26,27,28,31,34,35,36}_aarch64 --platform=manylinux2014_aarch64 \
    wheels/spudsort-*.whl numpy==1.24.2

"$bin_directory/spudsort" demo --tubers 25 --seed 4 --record clip >/dev/null
replay_arguments=(replay clip/belt.avi --site clip/site.yaml --json)
"$bin_directory/spudsort" "${replay_arguments[@]}" >host.json
env -u OPENBLAS_CORETYPE PYTHONPATH=site qemu-aarch64-static -cpu cortex-a76 -L root root/usr/bin/python3.11 -s -m spudsort "${replay_arguments[@]}" >arm.json
"$bin_directory/python" "$project_directory/tests/arm/compare.py" host.json arm.json
