#!/usr/bin/env bash
# Downloads Debian's packages nginx and nginx-dev, and unpacks them into a directory.
# Usage: unpack.sh OUTPUT_DIRECTORY
# Installing them instead would start a web server on port 80, and enable it at every boot.
set -euo pipefail
output_directory=$(realpath -m "$1")

work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
mkdir -p lists/partial
# A private copy of the package lists is up to date, and needs no root.
apt=(apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
echo "Unpacking into $output_directory: nginx nginx-dev"
"${apt[@]}" update
"${apt[@]}" download nginx nginx-dev
for package in *.deb; do
    dpkg-deb --extract "$package" root
done
rm -rf "$output_directory"
mkdir -p "$(dirname "$output_directory")"
mv root "$output_directory"
